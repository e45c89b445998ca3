//! Bounds the pods' connections, so that they cannot use up the memory and sockets that kubelet's
//! requests need, and one pod cannot shut out the others.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

const IN_ALL: usize = 512;
const PER_ADDRESS: usize = 128;

/// Free again once it is dropped.
pub type Place = Arc<IpAddr>;

#[derive(Default)]
pub struct Places(Vec<Weak<IpAddr>>);

impl Places {
    pub fn take(&mut self, client: IpAddr) -> Option<Place> {
        self.0.retain(|place| place.strong_count() > 0);
        let taken = self.0.iter().filter_map(Weak::upgrade);
        if self.0.len() >= IN_ALL || taken.filter(|place| **place == client).count() >= PER_ADDRESS
        {
            return None;
        }
        let place = Arc::new(client);
        self.0.push(Arc::downgrade(&place));
        Some(place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_pod_leaves_room_for_others_until_all_is_taken() {
        let mut places = Places::default();
        let mut grab = |pod: u8| -> Vec<Place> {
            std::iter::from_fn(|| places.take([10, 0, 0, pod].into())).collect()
        };
        let mut held = [1, 2, 3, 4, 5].map(&mut grab);
        assert_eq!(held.each_ref().map(Vec::len), [128, 128, 128, 128, 0]);
        held[0].truncate(100);
        assert_eq!(grab(5).len(), 28);
    }
}
