//! What guards hold of an allocation: a driver's map, or a loan to a foreign stream.

use std::{ops::Range, sync::Arc};

use super::Allocation;
use crate::{
    Result,
    access::{
        Loan,
        state::{AccessState, OpenMap},
    },
    driver::MapMode,
};

/// One guard's share in the map of an allocation. The last to close ends the map.
pub(crate) struct MapShare {
    allocation: Arc<Allocation>,
    /// Of the guard's range.
    pub(crate) address: usize,
}

impl MapShare {
    pub(crate) fn close(self) -> Result<()> {
        let is_unused = |map: &mut OpenMap| {
            map.guards -= 1;
            map.guards == 0
        };
        let unused = self.allocation.with_state(|state| state.map.take_if(is_unused));
        unused.map_or(Ok(()), |map| map.driver.close())
    }
}

impl Allocation {
    /// Has the driver map a range. The caller is inside the gate, and holds the only piece.
    pub(crate) unsafe fn open_map(
        self: &Arc<Self>,
        range: Range<usize>,
        mode: MapMode,
    ) -> Result<MapShare> {
        let writable = mode != MapMode::Read;
        let mapped = if writable { range.clone() } else { 0..self.capacity };
        let mut spare = None;
        let join = |map: &mut OpenMap| {
            map.guards += 1;
            MapShare {
                allocation: self.clone(),
                address: map.driver.address_of(self.place.add(range.start)),
            }
        };
        if let Some(share) = self.with_state(|state| state.map.as_mut().map(join)) {
            return Ok(share);
        }
        let connection = &self.domain.device().connection;
        // SAFETY: the gate has cleared the allocation, which counts as one range, and it closes the
        // map before any access that conflicts with it.
        let driver = unsafe { connection.map(self.place.add(mapped.start), mapped.len(), mode) }?;
        let own = OpenMap { driver, writable, guards: 0 };
        let share = self.with_state(|state| match &mut state.map {
            // Another reader has mapped it meanwhile.
            Some(map) => {
                spare = Some(own);
                join(map)
            }
            none => join(none.insert(own)),
        });
        spare.map_or(Ok(()), |spare| spare.driver.close()).map(|()| share)
    }

    /// Notes a range that has passed the gate, and that a guard now lends to a foreign stream.
    #[allow(dead_code, reason = "only some backends meet users' streams")]
    pub(crate) fn open_loan(&self, loan: Loan) {
        self.with_state(|state| state.loans.push(loan));
    }

    /// The caller goes on to put the foreign work through the gate.
    #[allow(dead_code, reason = "only some backends meet users' streams")]
    pub(crate) fn close_loan(&self, loan: &Loan) {
        self.with_state(|AccessState { loans, .. }| {
            _ = loans.iter().position(|open| open.is(loan)).map(|index| loans.swap_remove(index));
        });
    }
}
