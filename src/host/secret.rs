//! The secret by which kubelet is known on a host whose kernel cannot tell its sockets from a pod's.
//!
//! client-go sends no token over plain HTTP, but it does send a password that is in the server's URL. The
//! secret lives under /run, and the installed release gives it to kubelet at each of kubelet's starts.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nix::sys::socket::{MsgFlags, recv};
use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};

use super::files;

pub const DIRECTORY: &str = "/run/holdfast-kubelet";
/// It holds `USER:PASSWORD`, as curl's `--user` takes it.
pub const FILE: &str = "/run/holdfast-kubelet/secret";
/// Its length is a multiple of three, so every header that names it begins alike.
const USER: &str = "holdfast:";

pub struct Secret(String);

impl Secret {
    /// `None` if kubelet has none, or if this user cannot know it.
    pub fn read() -> io::Result<Option<Self>> {
        match std::fs::read_to_string(FILE) {
            Ok(secret) => Ok(Some(Self(secret))),
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                Ok(None)
            }
            Err(cause) => Err(cause),
        }
    }

    /// Returns this boot's secret, and makes it if there is none yet.
    pub fn read_or_make() -> io::Result<Self> {
        if let Some(secret) = Self::read()? {
            return Ok(secret);
        }
        let mut random = [0; 16];
        (SystemRandom::new().fill(&mut random)).map_err(|_| io::Error::other("no randomness"))?;
        let secret = format!("{USER}{:032x}", u128::from_ne_bytes(random));
        files::make_directory(Path::new(DIRECTORY))?;
        files::replace(Path::new(FILE), secret.as_bytes())?;
        Ok(Self(secret))
    }

    /// The secret as it is written in a URL, before the `@`.
    pub fn user_info(&self) -> &str {
        &self.0
    }

    pub fn authorization(&self) -> String {
        basic(&self.0)
    }

    /// Whether an `Authorization` header is meant for the agent, be it right or wrong.
    pub fn is_offered_in(authorization: &[u8]) -> bool {
        authorization.starts_with(basic(USER).as_bytes())
    }

    /// Compares digests, so that the time taken reveals nothing about the secret.
    pub fn matches(&self, authorization: &[u8]) -> bool {
        let own = digest(&SHA256, self.authorization().as_bytes());
        own.as_ref() == digest(&SHA256, authorization).as_ref()
    }

    /// Whether the unread request on a socket carries the secret.
    pub fn is_in_first_bytes(&self, socket: &impl AsRawFd) -> bool {
        let mut start = [0; 4096];
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        let start =
            recv(socket.as_raw_fd(), &mut start, flags).map_or(&[][..], |end| &start[..end]);
        let offered = memchr::memmem::find(start, basic(USER).as_bytes())
            .and_then(|at| start[at..].split(|&byte| byte == b'\r').next());
        offered.is_some_and(|offered| self.matches(offered))
    }
}

/// What to add to a refusal, for a person on the host who is taken for a pod.
pub fn hint() -> String {
    match Path::new(FILE).exists() {
        true => format!(". Here root on the host may have to show {FILE}, as with curl's --user"),
        false => String::new(),
    }
}

fn basic(user_info: &str) -> String {
    format!("Basic {}", STANDARD.encode(user_info))
}
