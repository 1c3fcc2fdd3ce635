//! Loopback ports that no other test takes, in this process or another.
//!
//! They lie below the range that the kernel gives to outgoing connections, so one stays free while its server is
//! down. A TCP port is claimed by holding the UDP port of the same number, which the kernel releases when we exit.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, UdpSocket};

use tokio::net::TcpSocket;

const FIRST: u16 = 12_000;
const COUNT: u64 = 20_000;

/// A loopback TCP port that nothing listens on, reserved until this process ends.
pub fn free_port() -> u16 {
    let Port { number, _claim: claim } = Port::claim();
    std::mem::forget(claim);
    number
}

pub(crate) struct Port {
    pub number: u16,
    _claim: UdpSocket,
}

impl Port {
    pub fn claim() -> Self {
        let random = RandomState::new();
        (0..1000)
            .find_map(|attempt| {
                Self::try_claim(FIRST + (random.hash_one(attempt) % COUNT) as u16).ok()
            })
            .expect("no free loopback port")
    }

    fn try_claim(number: u16) -> std::io::Result<Self> {
        let address = (Ipv4Addr::LOCALHOST, number).into();
        let claim = UdpSocket::bind(address)?;
        // The probe never listens, so a copy of it in a child that is being forked can't block the server's bind.
        let probe = TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind(address)?;
        Ok(Self { number, _claim: claim })
    }
}
