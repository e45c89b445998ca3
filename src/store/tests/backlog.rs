use std::time::Instant;

use super::super::backlog::has_grown;
use super::*;

const ROWS: usize = 3000;

/// A bucket of 12 MB that does not compress, in a store whose budget is spent for days.
async fn in_debt(dir: &Path) -> (Store, Bucket, Model) {
    let store = open_with_budget(dir, 1 << 30);
    let (bucket, mut model) = (store.create(Tier::Bulk, "test", false), Model::new());
    let mut stage = bucket.stage().unwrap();
    for (index, value) in noise(ROWS * 4000).chunks(4000).enumerate() {
        stage.put(&index.to_string(), Some(value)).await.unwrap();
        model.insert(index.to_string(), value.into());
    }
    stage.publish(&1, Durability::Now).unwrap();
    bucket.commit().await;
    store.common.budget.spend(1 << 32, Instant::now());
    (store, bucket, model)
}

fn await_shrinking(store: &Store) {
    while has_grown(Tier::Bulk, &store.database(Tier::Bulk).state.lock()) {
        std::thread::yield_now();
    }
}

#[tokio::test]
async fn small_changes_to_every_row_take_little_memory_and_reach_flash_whole() {
    let dir = tempfile::tempdir().unwrap();
    let (store, bucket, mut model) = in_debt(dir.path()).await;
    let before = (bucket.snapshot().unwrap(), model.clone());
    for (key, value) in &mut model {
        value[2000] ^= 1;
        put(&bucket, 1, key, value, Durability::Batch);
        await_shrinking(&store);
    }
    assert!(!store.is_congested());
    assert!(read(&before.0).await == before.1 && rows_of(&bucket).await == model);
    drop((before, bucket));
    close(store).await;
    assert!(contents(dir.path(), Tier::Bulk).await == [(1, model)]);
}

#[tokio::test]
async fn snapshots_keep_their_rows_through_diffs_stages_and_commits() {
    let dir = tempfile::tempdir().unwrap();
    let (store, bucket, mut model) = in_debt(dir.path()).await;
    let (mut rng, mut readers) = (fastrand::Rng::with_seed(1), Vec::new());
    let originals = model.clone();
    for round in 0..12 {
        let mut next = model.clone();
        let mut stage = (round % 3 == 1).then(|| bucket.stage().unwrap());
        for step in 0..500 {
            let key = rng.usize(..600).to_string();
            let mut value = (rng.u8(..20) > 0).then(|| originals[&key].clone());
            value.iter_mut().for_each(|it| it[rng.usize(..4000)] ^= 1);
            match &mut stage {
                Some(stage) => stage.put(&key, value.as_deref()).await.unwrap(),
                None => {
                    let rows = [(&*key, value.as_deref())];
                    bucket.write(&1, rows, Durability::Batch).unwrap()
                }
            }
            match value {
                Some(value) => next.insert(key, value),
                None => next.remove(&key),
            };
            await_shrinking(&store);
            if step == 400 && round % 4 == 3 {
                bucket.exempt();
                bucket.commit().await;
            }
        }
        if stage.is_none_or(|it| round % 2 == 1 && it.publish(&1, Durability::Batch).is_ok()) {
            model = next;
        }
        readers.push((bucket.snapshot().unwrap(), model.clone()));
        for (snapshot, then) in &readers {
            for key in (round..600).step_by(12).map(|index| index.to_string()) {
                let found = snapshot.get(&key).await.unwrap();
                assert!(found.as_ref() == then.get(&key), "round {round}, row {key}");
            }
        }
        if readers.len() > 2 {
            readers.swap_remove(rng.usize(..3));
        }
    }
    drop((readers, bucket));
    close(store).await;
    assert!(contents(dir.path(), Tier::Bulk).await == [(1, model)]);
}

#[tokio::test]
async fn an_owner_pays_for_its_whole_rows() {
    let dir = tempfile::tempdir().unwrap();
    let (store, owned, mut model) = in_debt(dir.path()).await;
    let share = store.common.shares.of("owner", &store.common.budget);
    owned.charge_to(share.clone());
    let other = store.create(Tier::Bulk, "test", false);
    put(&other, 2, "key", &noise(1 << 20), Durability::Batch);
    for (key, value) in model.iter_mut().take(1000) {
        value[2000] ^= 1;
        put(&owned, 1, key, value, Durability::Batch);
        await_shrinking(&store);
    }
    drop((owned, other));
    close(store).await;
    assert!(share.spend(0, Instant::now()) > 4e6);
}

#[tokio::test]
async fn owners_huge_rows_do_not_pile_up_while_nothing_is_written() {
    let dir = tempfile::tempdir().unwrap();
    let (store, ownerless, _) = in_debt(dir.path()).await;
    let huge = noise(1_000_000);
    let write = |bucket: &Bucket, value| bucket.write(&1, [("key", Some(value))], Durability::Now);
    let owned = ["a", "b", "c"].map(|owner| {
        let bucket = store.create(Tier::Bulk, "test", false);
        bucket.charge_to(store.common.shares.of(owner, &store.common.budget));
        bucket
    });
    let outcomes = owned.each_ref().map(|bucket| write(bucket, &*huge));
    assert_eq!(outcomes, [Ok(()), Ok(()), Err(StoreError::NoRoom)]);
    assert_eq!(write(&owned[2], &huge[..200_000]), Ok(()));
    assert_eq!(write(&ownerless, &huge), Ok(()));
    owned[0].remove();
    assert_eq!(write(&owned[2], &huge), Ok(()));
}
