use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;

use super::disk::Disk;
use super::workload::{RECORDING, Recording};
use super::{listed, seed, setting, share_out};

/// Each file, with the lists that its damage must leave alone.
const FILES: [(&str, &[usize]); 7] = [
    ("store/boot.wal", &[2]),
    ("store/boot.redb", &[2]),
    ("store/boot.redb", &[2]),
    ("store/bulk.redb", &[0, 1]),
    ("store/key", &[0, 2]),
    ("store/manifest.json", &[0, 1, 2]),
    ("pod-ca.pem", &[0, 1, 2]),
];
const BLOCK: usize = 4096;

/// Touches nothing else of the file, which may be in use. Returns what it did.
pub fn damage(file: &Path, rng: &mut Rng) -> String {
    let mut bytes = fs::read(file).unwrap();
    // Most of a database is free space, and its first bytes say where the rest is.
    let used: Vec<_> = (0..bytes.len())
        .step_by(61)
        .filter(|&at| bytes[at] != 0)
        .collect();
    let near = if rng.u8(..4) == 0 {
        rng.usize(..320)
    } else {
        rng.choice(used).unwrap_or(0)
    };
    let at = (near + rng.usize(..61)) % bytes.len();
    let block = at / BLOCK * BLOCK..(at / BLOCK * BLOCK + BLOCK).min(bytes.len());
    let kind = rng.choice([
        "flip", "flip", "flip", "flip", "zero", "noise", "truncate", "remove",
    ]);
    let open = fs::File::options().write(true).open(file).unwrap();
    match kind.unwrap() {
        "flip" => open.write_all_at(&[bytes[at] ^ 1 << rng.u8(..8)], at as u64),
        "zero" => open.write_all_at(&vec![0; block.len()], block.start as u64),
        "noise" => {
            rng.fill(&mut bytes[block.clone()]);
            open.write_all_at(&bytes[block.clone()], block.start as u64)
        }
        "truncate" => open.set_len(if rng.bool() { at } else { block.start } as u64),
        _ => return fs::remove_file(file).map(|()| "remove".into()).unwrap(),
    }
    .unwrap();
    format!("{} at {at}", kind.unwrap())
}

#[test]
fn damage_at_rest_gives_no_wrong_answer_and_spares_the_other_files() {
    let Recording {
        site, steps, lists, ..
    } = &*RECORDING;
    // One was stopped, and one lost its power while it ran.
    let disks = [steps.len(), steps.len() * 9 / 10].map(|count| {
        let mut disk = Disk::new();
        steps[..count].iter().for_each(|step| disk.take(step));
        disk
    });
    let (count, losses) = (setting("HOLDFAST_DAMAGES", 150), AtomicUsize::new(0));
    share_out(site, count, |agent, cases| {
        for case in cases {
            let mut rng = Rng::with_seed(seed() << 32 | case as u64);
            agent.kill();
            disks[rng.usize(..2)].cut(&agent.root, &mut rng);
            let (file, spared) = rng.choice(FILES).unwrap();
            let done = damage(&agent.root.join(file), &mut rng);
            let case = format!("seed {}, case {case}: {file}, {done}", seed());
            let _named = Named(&case);
            agent.start();
            for (index, list) in lists[..3].iter().enumerate() {
                match listed(agent, &list.path) {
                    Some(found) => assert!(list.had(&found, 0), "{found:.2000}"),
                    None if spared.contains(&index) => panic!("{} is lost", list.path),
                    None => drop(losses.fetch_add(1, Relaxed)),
                }
            }
            agent.health().get("/v1/healthz").expect(200);
        }
    });
    println!("{count} damaged disks, on which {losses:?} lists were refused");
    assert!(losses.into_inner() > count / 10, "the damage missed");
}

/// Names the case when anything in it fails.
pub struct Named<'a>(pub &'a str);

impl Drop for Named<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("failed: {}", self.0);
        }
    }
}
