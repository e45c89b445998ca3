use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use tempfile::TempDir;

use super::*;

mod backlog;
mod write_ahead;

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

fn open(dir: &Path) -> Store {
    Store::open(&settings(dir)).unwrap()
}

fn open_with_budget(dir: &Path, write_budget: u64) -> Store {
    let mut settings = settings(dir);
    settings.write_budget = write_budget;
    Store::open(&settings).unwrap()
}

fn put(bucket: &Bucket, meta: u32, key: &str, value: &[u8], when: Durability) {
    bucket.write(&meta, [(key, Some(value))], when).unwrap();
}

/// Bytes that do not compress.
fn noise(length: usize) -> Vec<u8> {
    let mut noise = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
}

async fn rows_of(bucket: &Bucket) -> Model {
    read(&bucket.snapshot().unwrap()).await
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
async fn after_a_kill(store: &Store, tier: Tier) -> Vec<(u32, Model)> {
    contents(copy_of(store, tier).path(), tier).await
}

fn copy_of(store: &Store, tier: Tier) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    fs::create_dir(copy.path().join("store")).unwrap();
    {
        let _no_commit = (
            store.common.boot_turn.lock(),
            store.database(tier).file.write(),
        );
        for name in [tier.file_name(), wal::FILE_NAME, "key", "manifest.json"] {
            let file = Path::new("store").join(name);
            let _ = fs::copy(store.root_dir().join(&file), copy.path().join(&file));
        }
    }
    copy
}

async fn contents(dir: &Path, tier: Tier) -> Vec<(u32, Model)> {
    let store = open(dir);
    let mut buckets = Vec::new();
    for (bucket, meta) in store.found(tier, "test").await {
        buckets.push((meta, rows_of(&bucket).await));
    }
    close(store).await;
    buckets.sort();
    buckets
}

async fn close(store: Store) {
    store.close().await;
    while store.databases.iter().any(|it| Arc::strong_count(it) > 1) {
        tokio::task::yield_now().await;
    }
}

async fn checkpoint(store: &Store) {
    store.flush();
    for database in &store.databases {
        let is_in_the_file =
            |it: &database::BucketState| it.saved == it.edits && it.logged.is_none();
        database
            .wait_until(|state| state.buckets.values().all(|it| is_in_the_file(it)))
            .await;
    }
}

fn one_row(value: &str) -> Model {
    Model::from([("key".into(), value.into())])
}

/// Leaves a plain bucket (1) and a secret one (2) in each file.
async fn filled_directory() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    for tier in Tier::ALL {
        for (meta, value) in [(1, "plain"), (2, "secret")] {
            let bucket = store.create(tier, "test", meta == 2);
            put(&bucket, meta, "key", value.as_bytes(), Durability::Batch);
        }
    }
    close(store).await;
    dir
}

fn filled() -> Vec<(u32, Model)> {
    vec![(1, one_row("plain")), (2, one_row("secret"))]
}

#[tokio::test]
async fn snapshots_and_flash_only_ever_show_states_that_existed() {
    for seed in 0..4 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let dir = tempfile::tempdir().unwrap();
        let store = open(dir.path());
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
                    let when = match rng.bool() {
                        true => Durability::Now,
                        false => Durability::Batch,
                    };
                    bucket.write(&history.len(), rows, when).unwrap();
                    history.push(next);
                }
                4..6 => {
                    let mut stage = bucket.stage().unwrap();
                    for _ in 0..rng.u8(0..100) {
                        let (key, value) = change(&mut rng);
                        stage.put(&key, value.as_deref()).await.unwrap();
                        if rng.u8(0..100) == 0 {
                            bucket.commit().await;
                            let found = after_a_kill(&store, tier).await;
                            let last = history.len() - 1;
                            assert_eq!(found, [(last as u32, history[last].clone())]);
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
                    let (at, rows) = after_a_kill(&store, tier).await.remove(0);
                    assert!(at as usize >= committed);
                    assert_eq!(rows, history[at as usize]);
                }
            }
            let newest = (bucket.snapshot().unwrap(), history.len() - 1);
            for (snapshot, at) in readers.iter().chain([&newest]) {
                assert_eq!(read(snapshot).await, history[*at], "seed {seed}");
                let key = format!("ns/{}", rng.u32(0..200));
                let found = snapshot.get(&key).await.unwrap();
                assert_eq!(found.as_ref(), history[*at].get(&key));
            }
        }

        // With the readers gone and every row deleted, nothing may be left over.
        drop(readers);
        let keys = history.last().unwrap().keys();
        bucket
            .write(&0, keys.map(|key| (key.as_str(), None)), Durability::Now)
            .unwrap();
        checkpoint(&store).await;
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
        let dir = filled_directory().await;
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
    let dir = filled_directory().await;
    fs::remove_file(dir.path().join("store/key")).unwrap();
    assert_eq!(contents(dir.path(), Tier::Boot).await, filled()[..1]);
}

#[tokio::test]
async fn a_key_that_damage_has_blanked_is_replaced() {
    for blank in [[0; 32], [0xff; 32]] {
        let dir = filled_directory().await;
        let key = dir.path().join("store/key");
        fs::write(&key, blank).unwrap();
        assert_eq!(contents(dir.path(), Tier::Boot).await, filled()[..1]);
        assert_ne!(fs::read(&key).unwrap(), blank);
    }
}

#[tokio::test]
async fn files_are_owner_only_and_one_agent_holds_them() {
    let dir = filled_directory().await;
    for entry in fs::read_dir(dir.path().join("store")).unwrap() {
        let mode = entry.unwrap().metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0);
    }
    let _first = open(dir.path());
    let second = Store::open(&settings(dir.path()));
    assert!(matches!(second, Err(OpenError::InUse(_))));
}

#[tokio::test]
async fn another_nodes_store_is_kept_and_not_served() {
    let dir = filled_directory().await;
    let mut renamed = settings(dir.path());
    renamed.node = "edge-2".into();
    let store = Store::open(&renamed).unwrap();
    assert!(store.found::<u32>(Tier::Boot, "test").await.is_empty());
    close(store).await;

    fs::remove_dir_all(dir.path().join("store")).unwrap();
    fs::rename(dir.path().join("store.previous"), dir.path().join("store")).unwrap();
    assert_eq!(contents(dir.path(), Tier::Boot).await, filled());
}

#[tokio::test]
async fn a_successors_store_opens_unless_it_says_otherwise_and_then_is_left_untouched() {
    let dir = filled_directory().await;
    let manifest = |oldest: u32| {
        let json =
            format!(r#"{{"format":3,"oldestReader":{oldest},"node":"edge-1","novelty":true}}"#);
        fs::write(dir.path().join("store/manifest.json"), json).unwrap();
    };
    manifest(1);
    assert_eq!(contents(dir.path(), Tier::Boot).await, filled());

    manifest(3);
    let files = || -> Model {
        let entries = fs::read_dir(dir.path().join("store"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        entries
            .map(|path| (path.display().to_string(), fs::read(path).unwrap()))
            .collect()
    };
    let before = files();
    let store = open(dir.path());
    let bucket = store.create(Tier::Boot, "test", false);
    put(&bucket, 3, "key", b"in memory", Durability::Now);
    bucket.commit().await;
    assert_eq!(rows_of(&bucket).await, one_row("in memory"));
    drop(bucket);
    close(store).await;
    assert!(files() == before);
}

#[tokio::test]
async fn a_spent_budget_holds_back_the_bulk_file_only_and_memory_stays_bounded() {
    let dir = tempfile::tempdir().unwrap();
    let store = open_with_budget(dir.path(), 1000);
    let [boot, bulk] = Tier::ALL.map(|tier| store.create(tier, "test", false));
    for bucket in [&boot, &bulk] {
        put(bucket, 1, "key", b"plain", Durability::Now);
        bucket.commit().await;
    }
    assert_eq!(after_a_kill(&store, Tier::Boot).await, filled()[..1]);
    assert_eq!(after_a_kill(&store, Tier::Bulk).await, []);
    assert_eq!(rows_of(&bulk).await, one_row("plain"));

    let noise = noise(1 << 20);
    let refusal = (0..10).find_map(|n| {
        bulk.write(&1, [(&*n.to_string(), Some(&*noise))], Durability::Now)
            .err()
    });
    assert_eq!(refusal, Some(StoreError::NoRoom));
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
        let store = open_with_budget(dir.path(), 8 << 20);
        store.found::<u32>(tier, "test").await;
        let bucket = store.create(tier, "test", false);
        fastrand::fill(&mut noise);
        if store.common.budget.is_ample(std::time::Instant::now()) {
            put(&bucket, 1, "key", &noise, Durability::Now);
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
    let store = open(dir.path());
    let bucket = store.create(Tier::Bulk, "test", false);
    // More than redb keeps in memory.
    let mut value = [0; 1000];
    for index in 0..1000 {
        fastrand::fill(&mut value);
        let key = format!("row-{index:03}");
        put(&bucket, 1, &key, &value, Durability::Whenever);
    }
    bucket.commit().await;
    rows_of(&bucket).await;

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
    let store = open(dir.path());
    let [lazy, other] = [(); 2].map(|()| store.create(Tier::Boot, "test", false));
    put(&lazy, 1, "key", b"plain", Durability::Whenever);
    assert_eq!(store.database(Tier::Boot).state.lock().batch_due, None);
    assert_eq!(after_a_kill(&store, Tier::Boot).await, []);

    put(&other, 2, "key", b"secret", Durability::Now);
    other.commit().await;
    assert_eq!(after_a_kill(&store, Tier::Boot).await, filled());
}

#[tokio::test]
async fn a_map_survives_a_restart_and_the_loss_of_its_bucket() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
    let map = PersistentMap::start(&store, Tier::Boot, "numbers");
    map.insert("one", 1);
    map.insert("two", 2);
    store.clear().await;
    map.commit().await;
    map.retain(|key, _| key != "one");
    drop(map);
    close(store).await;

    let map = PersistentMap::<u32>::start(&open(dir.path()), Tier::Boot, "numbers");
    map.loaded().await;
    assert_eq!(map.read(Clone::clone), HashMap::from([("two".into(), 2)]));
}

#[tokio::test]
async fn entries_that_come_and_go_while_the_budget_is_spent_leave_nothing_waiting() {
    let dir = tempfile::tempdir().unwrap();
    let store = open_with_budget(dir.path(), 1 << 20);
    let map = PersistentMap::start(&store, Tier::Bulk, "numbers");
    map.loaded().await;
    map.insert("stays", 0);
    map.insert("leaves", 0);
    map.commit().await;
    store
        .common
        .budget
        .spend(1 << 30, std::time::Instant::now());
    for number in 1..=5000 {
        map.retain(|key, _| key == "stays");
        map.insert(&format!("pod-{number}"), number);
        let waiting = store.database(Tier::Bulk).state.lock().pending_bytes();
        assert!(waiting < 32 << 10, "{waiting} bytes at {number}");
    }

    // A commit for another bucket's sake takes the old bucket from flash, and must bring the new one.
    let other = store.create(Tier::Bulk, "test", false);
    put(&other, 1, "key", b"value", Durability::Now);
    other.exempt();
    other.commit().await;
    let copy = copy_of(&store, Tier::Bulk);
    let found = PersistentMap::<u32>::start(&open(copy.path()), Tier::Bulk, "numbers");
    found.loaded().await;
    assert_eq!(found.read(Clone::clone), map.read(Clone::clone));
}

/// Returns a boot bucket whose last change was refused. The caller keeps commits from running.
fn overfill(store: &Store) -> Bucket {
    let noise = noise(9 << 20);
    let bucket = store.create(Tier::Boot, "test", false);
    let write = || bucket.write(&1, [("key", Some(&*noise))], Durability::Whenever);
    assert_eq!((write(), write()), (Ok(()), Err(StoreError::NoRoom)));
    bucket
}

#[tokio::test]
async fn the_store_stays_behind_until_a_refused_bucket_is_written_again() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path());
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
    let store = open(dir.path());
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

    let store = open(dir.path());
    let map = PersistentMap::<u32>::start(&store, Tier::Boot, "numbers");
    // On a busy machine, so large a file opens later than `loaded` would wait.
    let loaded = async {
        while map.read(HashMap::is_empty) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let _ = tokio::time::timeout(Duration::from_secs(60), loaded).await;
    assert_eq!(map.read(HashMap::len), 2);
}
