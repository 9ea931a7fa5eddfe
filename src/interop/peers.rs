//! Copies between two devices take the driver's own route exactly where it offers one.
//!
//! Two sandboxes of one device are two devices to the router, and the driver can really copy
//! between them, so both routes run on a machine with one device.

use crate::{
    Domain, Kind, Result, Route,
    testing::{Interceptor, Sandbox},
};

struct Offer(bool);

impl Interceptor for Offer {
    fn reaches(&self, _: bool) -> bool {
        self.0
    }
}

fn copy_between_sandboxes(domain: &Domain, offered: bool) -> Result<()> {
    let open = || {
        let sandbox = Sandbox::new(domain).tune(|tuning| tuning.shares_ram = false);
        sandbox.intercept(Offer(offered)).open()
    };
    let (near, far) = (open(), open());
    let data: Vec<u8> = (0..=250).cycle().take((1 << 20) + 7).collect();
    let route = if offered { Route::Native } else { Route::Staged };
    assert_eq!(near.route_from(&far, data.len()), route, "{domain}");

    let (mut dst, mut src) = (near.create(data.len() + 3)?, far.create(data.len())?);
    far.queue()?.write(&mut src, 0, &data)?;
    dst.copy_from(3, &src, ..)?;
    assert!(dst.to_vec()? == [&[0; 3], &data[..]].concat(), "{domain}, {route}");
    near.queue()?.copy(&mut dst, 0, &src, ..)?;
    src.fill(.., &[0])?;
    assert!(dst.map(..data.len())?[..] == data, "{domain}, {route}, queued");
    Ok(())
}

#[test]
fn the_route_follows_the_offer() -> Result<()> {
    let mut domains = Domain::all();
    domains.retain(|domain| matches!(domain.kind(), Kind::Cuda | Kind::OpenCl));
    if domains.is_empty() {
        eprintln!("skipped: there is no CUDA or OpenCL device");
    }
    let both =
        |domain| copy_between_sandboxes(domain, true).and(copy_between_sandboxes(domain, false));
    domains.iter().try_for_each(both)
}
