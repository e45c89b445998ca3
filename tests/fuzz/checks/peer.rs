//! What the kernel says of sockets and mounts.

use super::{ATTRIBUTES_AT, INODE_AT, cgroup2_mount, owner_in_row, parse_reply, row_address};
use crate::fuzz::Check;

impl Check {
    pub fn peer(input: &[u8]) {
        if let Ok(Some(socket)) = parse_reply(input) {
            // A reply that is cut short or of a closed socket must never pass for root's.
            assert!(input.len() >= ATTRIBUTES_AT && input[INODE_AT..][..4] != [0; 4]);
            let bare = parse_reply(&input[..ATTRIBUTES_AT]).ok().flatten();
            let bare = bare.map(|bare| (bare.uid, bare.cgroup));
            assert_eq!(bare, Some((socket.uid, None)));
        }
        let text = String::from_utf8_lossy(input);
        assert!(cgroup2_mount(&text).is_none_or(|mount| mount.starts_with("/sys")));
        for row in text.lines() {
            let mut addresses = row.split_ascii_whitespace().skip(1).map(row_address);
            if let (Some(Some(from)), Some(Some(to))) = (addresses.next(), addresses.next())
                && owner_in_row(row, from, to).is_some()
            {
                assert_eq!(owner_in_row(row, to, from).is_some(), from == to);
            }
        }
    }
}
