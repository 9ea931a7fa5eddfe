//! Migration and advice, as operations.
#![forbid(unsafe_code)]

use super::{Cleared, Endpoint, Label, Work};
use crate::{
    Advice, Error, Result, Side,
    access::{Access, Claims},
    driver::{Command, HostAccess},
    layout::{Layout, Role},
    schedule::{Connection, Cost, Placement, Recorder},
};

#[derive(Clone, Copy)]
pub(crate) enum HintKind {
    Migrate(Side),
    Advise(Advice),
}

impl HintKind {
    pub(crate) fn name(self) -> &'static str {
        if let HintKind::Migrate(_) = self { "migrate" } else { "advise" }
    }
}

pub(crate) struct Hint {
    pub(crate) at: Endpoint<'static>,
    pub(crate) range: Layout,
    pub(crate) kind: HintKind,
}

impl Hint {
    fn cost(&self) -> Cost {
        let at = self.at.location();
        match self.kind {
            HintKind::Migrate(_) if at.info.host != HostAccess::Hidden => {
                at.device.tuning.cost_class(self.range.bytes(), false)
            }
            _ => Cost::Small,
        }
    }

    fn has_driver(&self) -> bool {
        !self.at.location().device.info().is_host()
    }
}

impl Work for Hint {
    fn label(&self) -> Option<Label<'_>> {
        Some(Label {
            operation: self.kind.name(),
            domain: self.at.domain()?,
            bytes: self.range.bytes(),
        })
    }

    fn claims(&self) -> Claims<'_> {
        self.at.claim((&self.range, Role::Dst), Access::Hint).into_iter().collect()
    }

    fn placement(&self, connection: &Connection) -> Placement {
        match self.has_driver() {
            true if self.at.belongs_to(connection) => Placement::Stream(self.cost(), None),
            true => Placement::Worker,
            false => Placement::Caller,
        }
    }

    fn submit(&self, cleared: Cleared<'_>, recorder: &mut Recorder<'_>) -> Result<()> {
        let region = self.at.region(cleared).slice(0..self.range.bytes());
        let (at, len) = (region.place, region.len());
        let command = match self.kind {
            HintKind::Migrate(to) => Command::Migrate { at, len, to },
            HintKind::Advise(advice) => Command::Advise { at, len, advice },
        };
        recorder.submit_on(&[region], command, true)
    }

    fn run(&self, cleared: Cleared<'_>) -> Result<()> {
        let connection = &self.at.location().device.connection;
        match self.kind {
            _ if self.has_driver() => {
                Recorder::run(connection, |recorder| self.submit(cleared, recorder))
            }
            HintKind::Advise(Advice::Raw(_)) => {
                Err(Error::unsupported("host memory takes no vendor's advice"))
            }
            _ => Ok(()),
        }
    }
}
