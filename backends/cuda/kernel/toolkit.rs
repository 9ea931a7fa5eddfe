//! Where the CUDA toolkit's headers are. NVRTC does not look for them itself.
#![forbid(unsafe_code)]

use std::{
    env,
    path::{Path, PathBuf},
};

/// The folders to search for the toolkit's headers, given the path of the loaded NVRTC.
pub(super) fn include_folders(nvrtc: Option<&Path>) -> Vec<PathBuf> {
    // The headers that came with this NVRTC are sure to suit it, so they come first. Toolkits and
    // pip's packages of CUDA 13 have the first layout, pip's earlier ones the second, and conda's
    // and Debian's the last two.
    let target = match env::consts::ARCH {
        "aarch64" => "../targets/sbsa-linux".to_owned(),
        arch => format!("../targets/{arch}-linux"),
    };
    let layouts = ["..", "../../cuda_runtime", &target, "../.."];
    let library = nvrtc.and_then(|path| path.canonicalize().ok());
    let beside = library.as_deref().and_then(Path::parent).into_iter();
    // On Windows, the toolkit's installer sets `CUDA_PATH`.
    let named = ["CUDA_PATH", "CUDA_HOME"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let found = beside
        .flat_map(|folder| layouts.map(|layout| folder.join(layout)))
        .chain(named)
        .chain(["/usr/local/cuda".into()])
        .map(|root| root.join("include"))
        .find(|folder| folder.join("cuda_fp16.h").is_file());
    // CUDA 13 keeps the C++ libraries, such as `cuda/std`, in a folder of their own.
    let both = found.into_iter().flat_map(|folder| [folder.join("cccl"), folder]);
    both.filter(|folder| folder.is_dir()).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn finds_the_headers_beside_nvrtc() {
        for (libraries, headers) in [
            ("cuda/lib64", "cuda/include"),
            ("nvidia/cu13/lib", "nvidia/cu13/include"),
            ("nvidia/cuda_nvrtc/lib", "nvidia/cuda_runtime/include"),
            ("env/targets/x86_64-linux/lib", "env/targets/x86_64-linux/include"),
            ("usr/lib/x86_64-linux-gnu", "usr/include"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let [nvrtc, header] =
                [(libraries, "libnvrtc.so"), (headers, "cuda_fp16.h")].map(|(folder, name)| {
                    let folder = root.path().join(folder);
                    fs::create_dir_all(&folder).unwrap();
                    fs::write(folder.join(name), "").unwrap();
                    folder.join(name).canonicalize().unwrap()
                });
            let [found] = &super::include_folders(Some(&nvrtc))[..] else { panic!("{libraries}") };
            assert_eq!(found.join("cuda_fp16.h").canonicalize().unwrap(), header);
        }
    }
}
