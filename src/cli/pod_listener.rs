//! The flags of the listener for pods.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use crate::server::pods::Settings;

const DEFAULT_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 2, 1);
const DEFAULT_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 2, 1);

#[derive(clap::Args)]
#[command(next_help_heading = "Listeners")]
pub struct PodListenerFlags {
    /// Port of the TLS listener for pods
    #[arg(long, value_name = "PORT", default_value_t = 10268)]
    proxy_secure_port: u16,
    /// Whether to make an interface for the pods' listener. If not, it uses --bind-proxy-address
    #[arg(long, default_value = "true")]
    enable_dummy_if: bool,
    /// Name of that interface
    #[arg(long, value_name = "NAME", default_value = "hub-dummy0", value_parser = interface_name)]
    dummy_if_name: String,
    /// Address of that interface [default: 169.254.2.1, or fd00::2:1 if --bind-address is IPv6]
    #[arg(long, value_name = "IP", value_parser = interface_address)]
    dummy_if_ip: Option<IpAddr>,
}

impl PodListenerFlags {
    pub fn settings(&self, admin: IpAddr, proxy: IpAddr, root_dir: PathBuf) -> Settings {
        let given = self.dummy_if_ip.filter(|address| !address.is_unspecified());
        let address = match (self.enable_dummy_if, given, admin) {
            (false, ..) => proxy,
            (true, Some(address), _) => address,
            (true, None, IpAddr::V4(_)) => DEFAULT_V4.into(),
            (true, None, IpAddr::V6(_)) => DEFAULT_V6.into(),
        };
        Settings {
            address: SocketAddr::new(address, self.proxy_secure_port),
            interface: self.enable_dummy_if.then(|| self.dummy_if_name.clone()),
            root_dir,
        }
    }
}

fn interface_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    let allowed = |c: char| c.is_ascii_graphic() && !"/:%".contains(c);
    match name {
        "" | "." | ".." => Err("write a name like hub-dummy0"),
        _ if !name.chars().all(allowed) => Err("it must be ASCII, with no space, /, : or %"),
        _ if name.len() > 15 => Err("it must be at most 15 characters"),
        _ => Ok(name.into()),
    }
}

/// The unspecified address for an empty value, which asks for the default.
fn interface_address(text: &str) -> Result<IpAddr, &'static str> {
    if text.trim().is_empty() {
        return Ok(Ipv4Addr::UNSPECIFIED.into());
    }
    let address: IpAddr = text.trim().parse().map_err(|_| "it is no IP address")?;
    match address.to_canonical() {
        IpAddr::V4(v4) => match v4.octets() {
            [169, 254, 31, _] | [169, 254, 1, 1] => {
                Err("169.254.31.0/24 and 169.254.1.1 are reserved")
            }
            [169, 254, ..] => Ok(v4.into()),
            _ => Err("an IPv4 address must be in 169.254.0.0/16"),
        },
        IpAddr::V6(v6)
            if v6.is_unspecified()
                || v6.is_loopback()
                || v6.is_multicast()
                || v6.is_unicast_link_local() =>
        {
            Err("pods could not reach it; use an address like fd00::2:1")
        }
        routable => Ok(routable),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::cli::flags::Flags;

    fn parse(line: &str) -> Result<Flags, clap::Error> {
        Flags::try_parse_from(["holdfast"].into_iter().chain(line.split_whitespace()))
    }

    #[test]
    fn the_address_follows_the_other_listeners() {
        let dummy = Some("hub-dummy0");
        for (line, address, interface) in [
            ("", "169.254.2.1:10268", dummy),
            ("--bind-address=::1", "[fd00::2:1]:10268", dummy),
            ("--dummy-if-ip=169.254.9.9", "169.254.9.9:10268", dummy),
            (
                "--enable-dummy-if=false --bind-proxy-address=10.0.0.1 --proxy-secure-port=1",
                "10.0.0.1:1",
                None,
            ),
        ] {
            let settings = parse(line).unwrap().into_settings().unwrap().pods;
            assert_eq!(settings.address.to_string(), address);
            assert_eq!(settings.interface.as_deref(), interface);
        }
    }

    #[test]
    fn what_the_kernel_or_pods_could_not_use_is_refused() {
        for line in [
            "--dummy-if-ip=10.0.0.1",
            "--dummy-if-ip=::ffff:10.0.0.1",
            "--dummy-if-ip=169.254.31.7",
            "--dummy-if-ip=169.254.1.1",
            "--dummy-if-ip=fe80::1",
            "--dummy-if-name=sixteen-letters0",
            "--dummy-if-name=a/b",
            "--dummy-if-name=",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
