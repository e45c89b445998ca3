use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use super::*;

type Model = BTreeMap<String, Vec<u8>>;

fn settings(dir: &Path) -> Settings {
    Settings {
        root_dir: dir.into(),
        node: "edge-1".into(),
        quota: 512 << 20,
        write_budget: 1 << 40,
        flush_interval: Duration::from_secs(50),
    }
}

async fn read(snapshot: &Snapshot) -> Model {
    let mut rows = Vec::new();
    snapshot
        .for_each(|row| rows.push((row.key.to_string(), row.value.clone())))
        .await
        .unwrap();
    assert!(rows.is_sorted_by(|a, b| a.0 < b.0));
    rows.into_iter().collect()
}

/// What a process killed at this moment would find, in a store of its own.
async fn after_a_kill(store: &Store, dir: &Path, tier: Tier) -> Vec<(u32, Model)> {
    let copy = tempfile::tempdir().unwrap();
    fs::create_dir(copy.path().join("store")).unwrap();
    {
        let _no_commit = store.database(tier).file.write();
        for name in [tier.file_name(), "key", "manifest.json"] {
            let _ = fs::copy(
                dir.join("store").join(name),
                copy.path().join("store").join(name),
            );
        }
    }
    contents(copy.path(), tier).await
}

async fn contents(dir: &Path, tier: Tier) -> Vec<(u32, Model)> {
    let store = Store::open(&settings(dir)).unwrap();
    let mut buckets = Vec::new();
    for (bucket, meta) in store.found(tier, "test").await {
        buckets.push((meta, read(&bucket.snapshot().unwrap()).await));
    }
    close(store).await;
    buckets.sort();
    buckets
}

async fn close(store: Store) {
    store.close().await;
    while Arc::strong_count(store.database(Tier::Boot))
        + Arc::strong_count(store.database(Tier::Bulk))
        > 2
    {
        tokio::task::yield_now().await;
    }
}

fn one_row(value: &str) -> Model {
    Model::from([("key".into(), value.into())])
}

/// Leaves a plain bucket (1) and a secret one (2) in each file.
async fn fill(dir: &Path) {
    let store = Store::open(&settings(dir)).unwrap();
    for tier in Tier::ALL {
        for (meta, value) in [(1, "plain"), (2, "secret")] {
            let bucket = store.create(tier, "test", meta == 2);
            bucket
                .write(&meta, [("key", Some(value.as_bytes()))], Durability::Batch)
                .unwrap();
        }
    }
    close(store).await;
}

fn filled() -> Vec<(u32, Model)> {
    vec![(1, one_row("plain")), (2, one_row("secret"))]
}

#[tokio::test]
async fn snapshots_and_flash_only_ever_show_states_that_existed() {
    for seed in 0..4 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(&settings(dir.path())).unwrap();
        let tier = Tier::ALL[seed as usize % 2];
        let bucket = store.create(tier, "test", seed > 1);
        let mut history = vec![Model::new()];
        let mut committed = 0;
        let mut readers: Vec<(Snapshot, usize)> = Vec::new();
        bucket.write(&0, [], Durability::Now).unwrap();
        bucket.commit().await;

        for _ in 0..150 {
            let mut next = history.last().unwrap().clone();
            let mut change = |rng: &mut fastrand::Rng| {
                let key = format!("ns/{}", rng.u32(0..200));
                let value = (rng.u8(0..3) > 0).then(|| vec![rng.u8(..); rng.usize(1..300)]);
                match &value {
                    Some(value) => next.insert(key.clone(), value.clone()),
                    None => next.remove(&key),
                };
                (key, value)
            };
            match rng.u8(0..10) {
                0..4 => {
                    let rows: Vec<_> = (0..rng.u8(1..20)).map(|_| change(&mut rng)).collect();
                    let rows = rows
                        .iter()
                        .map(|(key, value)| (key.as_str(), value.as_deref()));
                    bucket
                        .write(
                            &history.len(),
                            rows,
                            if rng.bool() {
                                Durability::Now
                            } else {
                                Durability::Batch
                            },
                        )
                        .unwrap();
                    history.push(next);
                }
                4..6 => {
                    let mut stage = bucket.stage().unwrap();
                    for _ in 0..rng.u8(0..100) {
                        let (key, value) = change(&mut rng);
                        stage.put(&key, value.as_deref()).await.unwrap();
                        if rng.u8(0..100) == 0 {
                            bucket.commit().await;
                            let found = after_a_kill(&store, dir.path(), tier).await;
                            assert_eq!(
                                found,
                                [(history.len() as u32 - 1, history.last().unwrap().clone())]
                            );
                        }
                    }
                    if rng.bool() {
                        stage.publish(&history.len(), Durability::Batch).unwrap();
                        history.push(next);
                    }
                }
                6 => readers.push((bucket.snapshot().unwrap(), history.len() - 1)),
                7 if !readers.is_empty() => drop(readers.swap_remove(rng.usize(0..readers.len()))),
                8 => {
                    bucket.commit().await;
                    committed = history.len() - 1;
                }
                _ => {
                    let (at, rows) = after_a_kill(&store, dir.path(), tier).await.remove(0);
                    assert!(at as usize >= committed);
                    assert_eq!(rows, history[at as usize]);
                }
            }
            for (snapshot, at) in readers
                .iter()
                .chain([&(bucket.snapshot().unwrap(), history.len() - 1)])
            {
                assert_eq!(read(snapshot).await, history[*at], "seed {seed}");
                let key = format!("ns/{}", rng.u32(0..200));
                assert_eq!(
                    snapshot.get(&key).await.unwrap().as_ref(),
                    history[*at].get(&key)
                );
            }
        }

        // With the readers gone and every row deleted, nothing may be left over.
        drop(readers);
        let keys = history.last().unwrap().keys();
        bucket
            .write(&0, keys.map(|key| (key.as_str(), None)), Durability::Now)
            .unwrap();
        bucket.commit().await;
        assert_eq!(bucket.size(), 0, "seed {seed}");
    }
}

#[tokio::test]
async fn a_damaged_file_is_set_aside_and_spares_the_other() {
    let damages: [fn(&mut Vec<u8>); 3] = [
        |file| file.truncate(5000),
        |file| file[..64].fill(0),
        |file| file[4096..].fill(0x55),
    ];
    for damage in damages {
        let dir = tempfile::tempdir().unwrap();
        fill(dir.path()).await;
        let path = dir.path().join("store/bulk.redb");
        let mut file = fs::read(&path).unwrap();
        damage(&mut file);
        fs::write(&path, &file).unwrap();

        assert_eq!(contents(dir.path(), Tier::Bulk).await, []);
        assert_eq!(contents(dir.path(), Tier::Boot).await, filled());
        assert!(dir.path().join("store/bulk.damaged").exists());
    }
}

#[tokio::test]
async fn a_lost_key_costs_only_the_secrets() {
    let dir = tempfile::tempdir().unwrap();
    fill(dir.path()).await;
    fs::remove_file(dir.path().join("store/key")).unwrap();
    assert_eq!(contents(dir.path(), Tier::Boot).await, filled()[..1]);
}

#[tokio::test]
async fn files_are_owner_only_and_one_agent_holds_them() {
    let dir = tempfile::tempdir().unwrap();
    fill(dir.path()).await;
    for entry in fs::read_dir(dir.path().join("store")).unwrap() {
        assert_eq!(
            entry.unwrap().metadata().unwrap().permissions().mode() & 0o077,
            0
        );
    }
    let _first = Store::open(&settings(dir.path())).unwrap();
    assert!(matches!(
        Store::open(&settings(dir.path())),
        Err(OpenError::InUse(_))
    ));
}

#[tokio::test]
async fn another_nodes_store_is_kept_and_not_served() {
    let dir = tempfile::tempdir().unwrap();
    fill(dir.path()).await;
    let store = Store::open(&Settings {
        node: "edge-2".into(),
        ..settings(dir.path())
    })
    .unwrap();
    assert!(store.found::<u32>(Tier::Boot, "test").await.is_empty());
    close(store).await;

    fs::remove_dir_all(dir.path().join("store")).unwrap();
    fs::rename(dir.path().join("store.previous"), dir.path().join("store")).unwrap();
    assert_eq!(contents(dir.path(), Tier::Boot).await, filled());
}

#[tokio::test]
async fn a_successors_store_opens_unless_it_says_otherwise_and_then_is_left_untouched() {
    let dir = tempfile::tempdir().unwrap();
    fill(dir.path()).await;
    let manifest = |oldest: u32| {
        let json =
            format!(r#"{{"format":2,"oldestReader":{oldest},"node":"edge-1","novelty":true}}"#);
        fs::write(dir.path().join("store/manifest.json"), json).unwrap();
    };
    manifest(1);
    assert_eq!(contents(dir.path(), Tier::Boot).await, filled());

    manifest(2);
    let files = || -> Model {
        let entries = fs::read_dir(dir.path().join("store"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        entries
            .map(|path| (path.display().to_string(), fs::read(path).unwrap()))
            .collect()
    };
    let before = files();
    let store = Store::open(&settings(dir.path())).unwrap();
    let bucket = store.create(Tier::Boot, "test", false);
    bucket
        .write(&3, [("key", Some(&b"in memory"[..]))], Durability::Now)
        .unwrap();
    bucket.commit().await;
    assert_eq!(
        read(&bucket.snapshot().unwrap()).await,
        one_row("in memory")
    );
    drop(bucket);
    close(store).await;
    assert!(files() == before);
}

#[tokio::test]
async fn a_spent_budget_holds_back_the_bulk_file_only_and_memory_stays_bounded() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&Settings {
        write_budget: 1000,
        ..settings(dir.path())
    })
    .unwrap();
    let [boot, bulk] = Tier::ALL.map(|tier| store.create(tier, "test", false));
    for bucket in [&boot, &bulk] {
        bucket
            .write(&1, [("key", Some(&b"plain"[..]))], Durability::Now)
            .unwrap();
        bucket.commit().await;
    }
    assert_eq!(
        after_a_kill(&store, dir.path(), Tier::Boot).await,
        filled()[..1]
    );
    assert_eq!(after_a_kill(&store, dir.path(), Tier::Bulk).await, []);
    assert_eq!(read(&bulk.snapshot().unwrap()).await, one_row("plain"));

    let mut noise = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let refusal = (0..10).find_map(|n| {
        bulk.write(&1, [(&*n.to_string(), Some(&*noise))], Durability::Now)
            .err()
    });
    assert_eq!(refusal, Some(StoreError::NoRoom));
}

#[tokio::test]
async fn a_backlog_of_like_rows_takes_little_memory_and_reaches_flash_whole() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&Settings {
        write_budget: 1000,
        ..settings(dir.path())
    })
    .unwrap();
    store.found::<u32>(Tier::Bulk, "test").await;
    store.common.budget.spend(1000, std::time::Instant::now());
    let (bucket, mut model) = (store.create(Tier::Bulk, "test", false), Model::new());
    let mut shared = vec![0; 4000];
    fastrand::Rng::with_seed(1).fill(&mut shared);
    let mut earlier = None;
    // 12 MB, which would be refused if each row stood alone.
    for index in 0..4000 {
        let (key, value) = (
            (index % 3000).to_string(),
            [&shared[..], &[index as u8]].concat(),
        );
        bucket
            .write(&1, [(&*key, Some(&*value))], Durability::Batch)
            .unwrap();
        model.insert(key, value);
        if index == 2000 {
            earlier = Some((bucket.snapshot().unwrap(), model.clone()));
        }
    }
    let (snapshot, then) = earlier.unwrap();
    assert!(read(&snapshot).await == then && read(&bucket.snapshot().unwrap()).await == model);
    drop((snapshot, bucket));
    close(store).await;
    assert!(contents(dir.path(), Tier::Bulk).await == [(1, model)]);
}

#[tokio::test]
async fn a_restart_does_not_bring_the_budget_back() {
    for tier in Tier::ALL {
        let written = written_over_restarts(tier).await;
        assert!((1..=2 << 20).contains(&written), "{tier:?}: {written}");
    }
}

/// By a writer that stops when the budget is short.
async fn written_over_restarts(tier: Tier) -> usize {
    let dir = tempfile::tempdir().unwrap();
    let mut noise = vec![0; 200_000];
    let mut written = 0;
    for _ in 0..20 {
        let store = Store::open(&Settings {
            write_budget: 8 << 20,
            ..settings(dir.path())
        })
        .unwrap();
        store.found::<u32>(tier, "test").await;
        let bucket = store.create(tier, "test", false);
        fastrand::fill(&mut noise);
        if store.common.budget.is_ample(std::time::Instant::now()) {
            bucket
                .write(&1, [("key", Some(&*noise))], Durability::Now)
                .unwrap();
            written += noise.len();
        }
        drop(bucket);
        close(store).await;
    }
    written
}

#[tokio::test]
async fn a_flipped_bit_under_an_open_file_hides_no_row() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&settings(dir.path())).unwrap();
    let bucket = store.create(Tier::Bulk, "test", false);
    // More than redb keeps in memory.
    let mut value = [0; 1000];
    for index in 0..1000 {
        fastrand::fill(&mut value);
        let key = format!("row-{index:03}");
        bucket
            .write(&1, [(&*key, Some(&value[..]))], Durability::Whenever)
            .unwrap();
    }
    bucket.commit().await;
    read(&bucket.snapshot().unwrap()).await;

    // The row now seems to be of a later version, which no value's checksum is asked about.
    let path = dir.path().join("store/bulk.redb");
    let file = fs::File::options().write(true).open(&path).unwrap();
    for at in memchr::memmem::find_iter(&fs::read(&path).unwrap(), b"row-100\0") {
        file.write_all_at(&[1], at as u64 + 8).unwrap();
    }
    let found = bucket.snapshot().unwrap().for_each(|_| ()).await;
    assert!(found.is_err());
    store
        .database(Tier::Bulk)
        .wait_until(|state| state.buckets.is_empty())
        .await;
}

#[tokio::test]
async fn a_change_that_can_wait_causes_no_write_and_rides_with_the_next() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&settings(dir.path())).unwrap();
    let [lazy, other] = [(); 2].map(|()| store.create(Tier::Boot, "test", false));
    lazy.write(&1, [("key", Some(&b"plain"[..]))], Durability::Whenever)
        .unwrap();
    assert_eq!(store.database(Tier::Boot).state.lock().batch_due, None);
    assert_eq!(after_a_kill(&store, dir.path(), Tier::Boot).await, []);

    other
        .write(&2, [("key", Some(&b"secret"[..]))], Durability::Now)
        .unwrap();
    other.commit().await;
    assert_eq!(after_a_kill(&store, dir.path(), Tier::Boot).await, filled());
}

#[tokio::test]
async fn a_map_survives_a_restart_and_the_loss_of_its_bucket() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&settings(dir.path())).unwrap();
    let map = PersistentMap::start(&store, Tier::Boot, "numbers");
    map.insert("one", 1);
    map.insert("two", 2);
    store.clear().await;
    map.commit().await;
    map.retain(|key, _| key != "one");
    drop(map);
    close(store).await;

    let map = PersistentMap::<u32>::start(
        &Store::open(&settings(dir.path())).unwrap(),
        Tier::Boot,
        "numbers",
    );
    map.loaded().await;
    assert_eq!(map.read(Clone::clone), BTreeMap::from([("two".into(), 2)]));
}

/// Returns a boot bucket whose last change was refused. The caller keeps commits from running.
fn overfill(store: &Store) -> Bucket {
    let mut noise = vec![0; 9 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let bucket = store.create(Tier::Boot, "test", false);
    let write = || bucket.write(&1, [("key", Some(&*noise))], Durability::Whenever);
    assert_eq!((write(), write()), (Ok(()), Err(StoreError::NoRoom)));
    bucket
}

#[tokio::test]
async fn the_store_stays_behind_until_a_refused_bucket_is_written_again() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&settings(dir.path())).unwrap();
    let marker_becomes = async |present: bool| {
        let becomes = async {
            while dir.path().join("store/behind").exists() != present {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let outcome = tokio::time::timeout(Duration::from_secs(30), becomes).await;
        assert!(outcome.is_ok(), "marker present: {}", !present);
    };
    let save = async |bucket: &Bucket| {
        let row = [("key", Some(&b"plain"[..]))];
        bucket
            .write_regardless(bucket::to_meta(&2), &row, Durability::Now)
            .unwrap();
        let saved =
            |state: &database::DatabaseState| state.buckets.values().all(|s| s.saved == s.edits);
        store.database(Tier::Boot).wait_until(saved).await;
    };
    let refused = {
        let _no_commit = store.common.boot_turn.lock();
        overfill(&store)
    };
    let other = store.create(Tier::Boot, "test", false);
    for _ in 0..4 {
        save(&other).await;
    }
    marker_becomes(true).await;
    store.rewrite_refused(save(&refused)).await;
    marker_becomes(false).await;
}

#[tokio::test]
async fn a_map_keeps_its_entries_when_other_writes_are_refused() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(&settings(dir.path())).unwrap();
    let map = PersistentMap::start(&store, Tier::Boot, "numbers");
    map.insert("one", 1);
    map.commit().await;
    {
        let _no_commit = store.common.boot_turn.lock();
        overfill(&store);
        map.insert("two", 2);
    }
    drop(map);
    close(store).await;

    let store = Store::open(&settings(dir.path())).unwrap();
    let map = PersistentMap::<u32>::start(&store, Tier::Boot, "numbers");
    // On a busy machine, so large a file opens later than `loaded` would wait.
    let loaded = async {
        while map.read(BTreeMap::is_empty) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let _ = tokio::time::timeout(Duration::from_secs(60), loaded).await;
    assert_eq!(map.read(BTreeMap::len), 2);
}
