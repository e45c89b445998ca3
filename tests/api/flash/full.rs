//! A disk that stops taking writes halfway through a relist.

use nix::errno::Errno;

use super::card::Card;
use crate::harness::cluster::Cluster;
use crate::harness::objects::{items, noise, version};
use crate::harness::site::Site;
use crate::harness::wait::eventually;
use crate::operator;

#[test]
fn a_relist_that_fills_the_disk_or_finds_it_read_only_leaves_the_earlier_list() {
    let mut site = Site::prepare(Cluster::shared());
    site.grant(&site.user());
    site.agent.flag("--flush-interval", "50ms");
    let card = Card::under(&mut site.agent);
    let mut site = site.started();
    // 2 MB, which are staged in several commits.
    let change_all = |site: &Site| -> Vec<u64> {
        let change = |index| version(&site.set(&format!("n{index}"), &noise(200_000)));
        (0..10).map(change).collect()
    };
    let listed = |site: &Site| -> Vec<u64> {
        let list = site.local.get(&site.path("configmaps")).ok();
        items(&list).iter().map(version).collect()
    };
    let stored = change_all(&site);
    assert_eq!(listed(&site), stored);
    // Whatever was left to write is written now.
    site.restart_offline();

    for error in [Errno::ENOSPC, Errno::EROFS] {
        site.heal();
        let latest = change_all(&site);
        card.fail_after(1_500_000, error as i32);
        assert_eq!(listed(&site), latest);
        eventually("the status says that the store is behind", || {
            let said = operator::text(&site, "status").1;
            said.contains("the store is behind") && said.contains(error.desc())
        });
        assert_eq!(listed(&site), latest);
        site.agent.kill();
        card.fail_after(0, 0);
        site.reboot_offline();
        assert_eq!(listed(&site), stored, "{error}");
    }
}
