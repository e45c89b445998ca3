use std::time::Instant;

use super::*;

const BLOCK: u64 = 4096;

/// The bucket's first state is in the database file, and its next `logged` are in the log.
async fn with_logged_changes(dir: &Path, logged: u32) -> (Store, Bucket) {
    let store = open(dir);
    let bucket = store.create(Tier::Boot, "test", true);
    for state in 0..=logged {
        set(&bucket, state).await;
    }
    (store, bucket)
}

async fn set(bucket: &Bucket, state: u32) {
    put(
        bucket,
        state,
        "key",
        state.to_string().as_bytes(),
        Durability::Now,
    );
    bucket.commit().await;
}

fn only(state: u32) -> Vec<(u32, Model)> {
    vec![(state, one_row(&state.to_string()))]
}

async fn is_behind(dir: &Path) -> bool {
    let store = open(dir);
    store.found::<u32>(Tier::Boot, "test").await;
    let is_behind = store.is_behind();
    close(store).await;
    is_behind
}

fn log_in(dir: &Path) -> PathBuf {
    dir.join("store").join(wal::FILE_NAME)
}

#[tokio::test]
async fn a_small_change_writes_one_block_and_outlasts_a_kill_however_often_the_log_fills() {
    let dir = tempfile::tempdir().unwrap();
    let (store, bucket) = with_logged_changes(dir.path(), 1).await;
    let mut checkpoints = 0;
    for state in 2..80 {
        let before = store.written_bytes(Tier::Boot);
        set(&bucket, state).await;
        checkpoints += u32::from(store.written_bytes(Tier::Boot) - before != BLOCK);
        assert_eq!(after_a_kill(&store, Tier::Boot).await, only(state));
    }
    assert_eq!(checkpoints, 1);
}

#[tokio::test]
async fn buckets_that_came_and_went_in_the_log_stay_so_through_any_number_of_kills() {
    let dir = tempfile::tempdir().unwrap();
    let (store, old) = with_logged_changes(dir.path(), 1).await;
    let [passing, new] = [(); 2].map(|()| store.create(Tier::Boot, "test", false));
    set(&passing, 5).await;
    [old, passing].iter().for_each(Bucket::remove);
    set(&new, 6).await;

    let copy = copy_of(&store, Tier::Boot);
    let stopped = Store::open_read_only(copy.path(), &[Tier::Boot]).unwrap();
    assert_eq!(stopped.found::<u32>(Tier::Boot, "test").await.len(), 1);
    let next = open(copy.path());
    let (bucket, _) = next.found::<u32>(Tier::Boot, "test").await.remove(0);
    assert_eq!(after_a_kill(&next, Tier::Boot).await, only(6));
    for state in 7..9 {
        set(&bucket, state).await;
        assert_eq!(after_a_kill(&next, Tier::Boot).await, only(state));
    }
}

#[tokio::test]
async fn after_a_flush_or_a_stop_the_database_file_has_everything() {
    let dir = tempfile::tempdir().unwrap();
    let (store, bucket) = with_logged_changes(dir.path(), 3).await;
    checkpoint(&store).await;
    let copy = copy_of(&store, Tier::Boot);
    fs::remove_file(log_in(copy.path())).unwrap();
    assert_eq!(contents(copy.path(), Tier::Boot).await, only(3));

    set(&bucket, 4).await;
    drop(bucket);
    close(store).await;
    fs::remove_file(log_in(dir.path())).unwrap();
    assert_eq!(contents(dir.path(), Tier::Boot).await, only(4));
}

#[tokio::test]
async fn a_damaged_log_gives_an_earlier_state_and_says_so() {
    let dir = tempfile::tempdir().unwrap();
    let (store, _bucket) = with_logged_changes(dir.path(), 3).await;
    type Damage = fn(&fs::File) -> std::io::Result<()>;
    let cases: [(Damage, u32, bool); 4] = [
        (|_| Ok(()), 3, false),
        (|log| log.write_all_at(b"damage", BLOCK + 30), 1, true),
        (|log| log.set_len(2 * BLOCK), 2, true),
        // The last commit may have been torn by a power cut.
        (|log| log.write_all_at(b"damage", 2 * BLOCK + 30), 2, false),
    ];
    for (damage, state, shows) in cases {
        let copy = copy_of(&store, Tier::Boot);
        damage(&directory::owner_only().open(log_in(copy.path())).unwrap()).unwrap();
        assert_eq!(is_behind(copy.path()).await, shows, "{state}");
        assert_eq!(contents(copy.path(), Tier::Boot).await, only(state));
    }
}

#[tokio::test]
async fn a_log_that_is_removed_under_a_running_agent_costs_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let (store, bucket) = with_logged_changes(dir.path(), 3).await;
    fs::remove_file(log_in(dir.path())).unwrap();
    store.scrub(ScrubDepth::Quick).await;
    set(&bucket, 4).await;
    assert_eq!(after_a_kill(&store, Tier::Boot).await, only(4));
    set(&bucket, 5).await;
    assert_eq!(after_a_kill(&store, Tier::Boot).await, only(5));
}

#[tokio::test]
async fn an_empty_log_that_is_removed_is_made_again_before_a_boot_could_miss_it() {
    let dir = tempfile::tempdir().unwrap();
    let (store, _bucket) = with_logged_changes(dir.path(), 0).await;
    // It returns once the writer has begun the log.
    store.scrub(ScrubDepth::Quick).await;
    fs::remove_file(log_in(dir.path())).unwrap();
    store.scrub(ScrubDepth::Quick).await;
    assert!(!is_behind(copy_of(&store, Tier::Boot).path()).await);
}

#[tokio::test]
async fn a_store_of_the_first_format_stays_so_at_first() {
    let dir = filled_directory().await;
    let manifest = || fs::read_to_string(dir.path().join("store/manifest.json")).unwrap();
    assert!(manifest().contains(r#""format": 1"#));
    let (store, bucket) = with_logged_changes(dir.path(), 3).await;
    assert!(manifest().contains(r#""format": 1"#) && !log_in(dir.path()).exists());
    drop((store, bucket));
}

#[tokio::test]
async fn the_budget_pays_for_the_file_systems_journal_once_in_a_burst_of_changes() {
    let dir = tempfile::tempdir().unwrap();
    // So small that it regains less than a block in half a minute.
    let store = open_with_budget(dir.path(), 10_000_000);
    let bucket = store.create(Tier::Boot, "test", true);
    let spent = || store.common.budget.spent(Instant::now());
    for state in 0..2 {
        set(&bucket, state).await;
    }
    let (began, before) = (Instant::now(), spent());
    for state in 2..22 {
        set(&bucket, state).await;
    }
    let journals = (1 + began.elapsed().as_secs() / 5) * backend::SYNC_COST;
    assert!((19 * BLOCK..=20 * BLOCK + journals).contains(&(spent() - before)));
}
