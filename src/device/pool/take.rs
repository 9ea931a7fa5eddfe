//! Finding a block for a new handle: the parked one, a free range, an idle block, or a new one.

#![forbid(unsafe_code)]

use super::{
    Block, Pool,
    accounts::Accounts,
    allocate,
    block::BlockInfo,
    classes,
    slabs::{GRANULE, Tier},
};
use crate::{Error, Result, base::sync::own_shard};

#[derive(Clone, Copy)]
struct Request {
    /// What the handle needs.
    len: usize,
    /// What a new block for it holds.
    size: usize,
    /// The unit of slabs, if a whole block is to become one.
    page: Option<usize>,
}

impl Pool {
    /// A block of at least `len` bytes, which is not zero. Never waits for work in flight.
    #[inline]
    pub(crate) fn take(&self, len: usize) -> Result<Block> {
        let (size, page) = match self.page() {
            // Rounding, and the gaps in slabs, must not eat into a user's limit.
            _ if self.limit() != usize::MAX => (len, None),
            Some(page) if len <= self.largest.saturating_sub(page + GRANULE) => {
                (len.next_multiple_of(GRANULE), Some(page))
            }
            // Rounding helps only blocks that can be cached.
            _ if len > self.max_idle.min(self.largest) => (len, None),
            _ => (classes::round_up(len).min(self.largest), None),
        };
        match self.shared().parked[own_shard()].take() {
            Some(block) if block.size == size && block.in_slab.is_some() == page.is_some() => {
                Ok(block)
            }
            misfit => self.serve(Request { len, size, page }, misfit),
        }
    }

    /// Caches `misfit` first.
    fn serve(&self, request: Request, misfit: Option<Block>) -> Result<Block> {
        let Request { len, size, page } = request;
        let mut new_size = size;
        let cached = self.with(|accounts| {
            misfit.into_iter().for_each(|block| self.leave_use(accounts, block));
            if len > self.largest {
                return Err(Error::too_large(len as u128, self.largest));
            }
            self.check_room(accounts, size)?;
            let cached = self.find(accounts, request).or_else(|| {
                self.unpark(accounts);
                self.find(accounts, request)
            });
            if let Some(block) = cached {
                self.enter_use(accounts, block.size);
                return Ok(Some(block));
            }
            // Another thread may have set a limit just now.
            if let Some(page) = page.filter(|_| self.limit() == usize::MAX) {
                new_size = accounts.slabs.next_size(size, page).min(self.largest);
            }
            accounts.requested += new_size;
            accounts.growth += new_size;
            Ok(None)
        });
        cached.transpose().unwrap_or_else(|| match self.grow(request, new_size) {
            // There may be room for the handle, though not for a slab or for its rounding.
            Err(Error::OutOfMemory { .. }) if len < new_size => {
                self.serve(Request { len, size: len, page: None }, None)
            }
            taken => taken,
        })
    }

    /// Counts `size` bytes against the limit while `allocate` gets them from a driver.
    pub(crate) fn while_reserved<T>(
        &self,
        size: usize,
        allocate: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.with(|accounts| self.check_room(accounts, size).map(|()| accounts.requested += size))?;
        let outcome = allocate();
        self.with(|accounts| accounts.requested -= size);
        outcome
    }

    /// Fails unless the limit has room for `size` bytes more, once the cache has given way.
    pub(super) fn check_room(&self, accounts: &mut Accounts, size: usize) -> Result<()> {
        let limit = self.limit();
        if limit == usize::MAX {
            return Ok(());
        }
        self.unpark(accounts);
        let busy = accounts.busy();
        if size > limit.saturating_sub(busy) {
            let reason = format!("the domain's limit is {limit} bytes, and {busy} are taken");
            return Err(Error::out_of_memory(reason));
        }
        Ok(())
    }

    fn find(&self, accounts: &mut Accounts, Request { len, size, page }: Request) -> Option<Block> {
        // Free ranges serve under a limit too, since the memory is taken already.
        let range = self.page().and_then(|page| accounts.take_range(size, Tier::of(size, page)));
        range.or_else(|| {
            let Some(page) = page else { return accounts.take_idle(len..=size) };
            let tier = Tier::of(size, page);
            let slab = accounts.take_idle(tier.reuses(size, page))?;
            Some(accounts.split(slab, size, tier))
        })
    }

    /// Serves a request from a new allocation of `new_size` bytes, which are counted as requested.
    fn grow(&self, Request { size, page, .. }: Request, new_size: usize) -> Result<Block> {
        let memory = allocate(&self.connection, self.kind, new_size);
        self.with(|accounts| {
            accounts.requested -= new_size;
            accounts.driver_allocations += 1;
            let mut block = BlockInfo::new(memory?, new_size);
            if let Some(page) = page {
                block = accounts.split(block, size, Tier::of(size, page));
            }
            self.enter_use(accounts, block.size);
            Ok(block)
        })
    }

    pub(super) fn enter_use(&self, accounts: &mut Accounts, size: usize) {
        if accounts.in_use + size > accounts.peak {
            self.unpark(accounts);
        }
        accounts.in_use += size;
        accounts.peak = accounts.peak.max(accounts.in_use);
    }
}
