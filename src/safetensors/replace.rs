//! Putting new files in the place of a checkpoint, so that at every moment either the old one or
//! the new one is whole.
#![forbid(unsafe_code)]

use std::{
    collections::HashSet,
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Write},
    path::{self, Path, PathBuf},
};

use scopeguard::{ScopeGuard, guard};
use tempfile::TempPath;

use super::{
    index,
    locate::{USUAL_NAME, shard_count},
    shard::Version,
    workspace::Workspace,
};
use crate::{Error, Result};

/// Where a checkpoint is to be saved.
pub(super) struct Target {
    /// The single file, for which shards and their index may stand.
    pub(super) path: PathBuf,
    folder: PathBuf,
    index: PathBuf,
    /// What the names of the shards start with.
    stem: String,
}

impl Target {
    pub(super) fn new(path: &Path) -> Result<Self> {
        let names_folder = path.as_os_str().to_string_lossy().ends_with(path::is_separator);
        let path =
            if names_folder || path.is_dir() { path.join(USUAL_NAME) } else { path.to_owned() };
        let path = path::absolute(path).map_err(Error::io)?;
        if index::is_index(&path) {
            let reason = "a .json file is an index; name the checkpoint, as in model.safetensors";
            return Err(Error::invalid(reason));
        }
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Error::invalid("the path has no file name"));
        };
        if fs::metadata(&path).is_ok_and(|status| !status.is_file()) {
            return Err(Error::invalid("this is not a regular file"));
        }
        let name = name.to_string_lossy();
        let stem = name.strip_suffix(".safetensors").unwrap_or(&name).to_owned();
        Ok(Self { folder: folder.to_owned(), index: index::path_for(&path), stem, path })
    }

    /// The status of the old checkpoint's file, or of its first shard.
    pub(super) fn old_status(&self) -> Option<Metadata> {
        let first_shard = || self.old_shards().iter().find_map(|shard| fs::metadata(shard).ok());
        fs::metadata(&self.path).ok().or_else(first_shard)
    }

    /// The shards that the present index names, if their names say that they are its own.
    fn old_shards(&self) -> Vec<PathBuf> {
        let is_own = |name: &str| {
            let rest = name.strip_prefix(&self.stem).and_then(|rest| rest.rsplitn(4, '-').nth(3));
            let is_generation =
                |it: &str| it.strip_prefix('.').is_some_and(|it| it.parse::<u32>().is_ok());
            shard_count(name).is_some() && rest.is_some_and(|it| it.is_empty() || is_generation(it))
        };
        let shards = index::read(&self.index).unwrap_or_default().into_keys();
        let own = shards.filter(|shard| shard.to_str().is_some_and(is_own));
        own.map(|shard| self.folder.join(shard)).collect()
    }

    pub(super) fn workspace(&self) -> io::Result<Workspace> {
        Workspace::new(&self.folder, &self.stem)
    }

    /// Some readers prefer an index to the single file, so an old one must not outlast the call.
    /// It goes before its shards, so that it never names one that is missing.
    pub(super) fn replace_with_file(&self, file: TempPath) -> io::Result<()> {
        let (old_index, obsolete) = (version_at(&self.index), self.old_shards());
        file.persist(&self.path)?;
        self.sync_folder()?;
        if self.retire(&self.index, old_index)? {
            obsolete.iter().for_each(|shard| _ = fs::remove_file(shard));
        }
        Ok(())
    }

    /// Removes `path` if it is still the `old` file. A newer one belongs to a save that runs beside
    /// this one, and two saves must not remove each other's. Says whether it did.
    fn retire(&self, path: &Path, old: Option<Version>) -> io::Result<bool> {
        if old.is_none() || version_at(path) != old {
            return Ok(false);
        }
        match fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            removed => removed.and_then(|()| self.sync_folder()).map(|()| true),
        }
    }

    /// Many files cannot be replaced in one step. So the shards take names that are free, and the
    /// one rename of the index makes them the checkpoint.
    pub(super) fn replace_with_shards(
        &self,
        workspace: &Workspace,
        shards: Vec<TempPath>,
        index_of: impl FnOnce(&[String]) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let names = self.claim_names(shards.len()).map_err(Error::io)?;
        let json = index_of(&names)?;
        let commit = || {
            for (shard, name) in shards.into_iter().zip(&*names) {
                shard.persist(self.folder.join(name))?;
            }
            let like = fs::metadata(&self.index).or_else(|_| fs::metadata(&self.path)).ok();
            let mut index = workspace.file(like.as_ref())?;
            index.write_all(&json)?;
            index.as_file().sync_all()?;
            self.sync_folder()?;

            let (old_file, mut obsolete) = (version_at(&self.path), self.old_shards());
            index.persist(&self.index)?;
            let kept = ScopeGuard::into_inner(names);
            self.sync_folder()?;
            // Readers prefer the single file, so it must not outlast the call.
            self.retire(&self.path, old_file)?;
            // An old shard that was missing may have left its name to a new one.
            let kept: HashSet<_> = kept.iter().map(|it| self.folder.join(it)).collect();
            obsolete.retain(|shard| !kept.contains(shard));
            obsolete.iter().for_each(|shard| _ = fs::remove_file(shard));
            Ok(())
        };
        commit().map_err(Error::io)
    }

    /// Creates an empty file under each name. They are the usual names if those are free, and
    /// otherwise have a number after the stem, as in `model.1-00001-of-00002.safetensors`.
    ///
    /// The files are removed again unless the guard is defused.
    fn claim_names(
        &self,
        count: usize,
    ) -> io::Result<ScopeGuard<Vec<String>, impl FnOnce(Vec<String>)>> {
        let remove = |name: String| _ = fs::remove_file(self.folder.join(name));
        let (mut stem, mut generation) = (self.stem.clone(), 0u32);
        loop {
            let mut names = guard(Vec::new(), move |names| names.into_iter().for_each(remove));
            let claimed = (1..=count).try_for_each(|number| {
                let name = format!("{stem}-{number:05}-of-{count:05}.safetensors");
                File::create_new(self.folder.join(&name)).map(|_| names.push(name))
            });
            match claimed {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => generation += 1,
                claimed => return claimed.map(|()| names),
            }
            stem = format!("{}.{generation}", self.stem);
        }
    }

    /// Makes the renames durable. Some file systems have no such call, and Windows has none.
    fn sync_folder(&self) -> io::Result<()> {
        use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
        match File::open(&self.folder).and_then(|folder| folder.sync_all()) {
            Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => {
                Ok(())
            }
            synced => synced,
        }
    }
}

fn version_at(path: &Path) -> Option<Version> {
    path.symlink_metadata().ok().as_ref().map(Version::of)
}
