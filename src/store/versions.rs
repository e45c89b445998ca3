//! Which versions of a row can still be seen. Pure.
//!
//! Every change of a bucket has a sequence number, and a row is stored under the number that wrote it.
//! A reader sees, of each row, the newest version at or before its own number. So a list needs no
//! open transaction, and a relist is staged under a number that nobody can see yet.

/// The sequence numbers of one bucket that readers can see.
#[derive(Clone, Debug, Default)]
pub struct VisibleRevisions {
    /// The number of the current state.
    pub published: u64,
    /// The numbers that snapshots are reading.
    pub pins: Vec<u64>,
    /// Numbers that were staged and not published.
    pub void: Vec<u64>,
    /// The number in `void` that is still being staged, and may yet be published.
    pub staging: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct RowVersion {
    pub seq: u64,
    pub deleted: bool,
}

impl VisibleRevisions {
    /// Whether anyone sees a version that was written at `seq` and replaced at `until`.
    pub fn sees(&self, seq: u64, until: u64) -> bool {
        let span = seq..until;
        span.contains(&self.published) || self.pins.iter().any(|pin| span.contains(pin))
    }

    /// Of all the versions of a row, oldest first, which must stay.
    pub fn keep(&self, versions: &[RowVersion]) -> Vec<bool> {
        let mut hides_one = false;
        let decide = |(at, version): (usize, &RowVersion)| {
            if self.void.contains(&version.seq) {
                return self.staging == Some(version.seq);
            }
            let next = versions[at + 1..]
                .iter()
                .find(|next| !self.void.contains(&next.seq));
            let seen = self.sees(version.seq, next.map_or(u64::MAX, |next| next.seq));
            let keep = seen && (hides_one || !version.deleted);
            hides_one |= keep;
            keep
        };
        versions.iter().enumerate().map(decide).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(versions: &[RowVersion], void: &[u64], at: u64) -> Option<u64> {
        let newest = versions
            .iter()
            .rfind(|v| v.seq <= at && !void.contains(&v.seq));
        newest.filter(|v| !v.deleted).map(|v| v.seq)
    }

    #[test]
    fn pruning_changes_nothing_that_anyone_sees_and_leaves_nothing_unseen() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let versions: Vec<_> = (1..=9)
                .map(|seq| (seq, rng.u8(0..4)))
                .filter(|(_, roll)| *roll < 2)
                .map(|(seq, roll)| RowVersion {
                    seq,
                    deleted: roll == 0,
                })
                .collect();
            let visible = VisibleRevisions {
                published: 8,
                pins: (0..rng.usize(0..3)).map(|_| rng.u64(0..=8)).collect(),
                void: vec![rng.u64(1..8), 9],
                staging: rng.bool().then_some(9),
            };
            let keep = visible.keep(&versions);
            let kept: Vec<_> = versions
                .iter()
                .zip(keep)
                .filter(|(_, k)| *k)
                .map(|(v, _)| *v)
                .collect();
            for &at in visible.pins.iter().chain([&8]) {
                assert_eq!(
                    seen(&kept, &visible.void, at),
                    seen(&versions, &visible.void, at)
                );
            }
            if visible.staging.is_some() {
                let void = &visible.void[..1];
                assert_eq!(seen(&kept, void, 9), seen(&versions, void, 9));
            } else if visible.pins.is_empty() {
                assert_eq!(
                    kept.len(),
                    usize::from(seen(&versions, &visible.void, 8).is_some())
                );
            }
        }
    }
}
