//! Reviews offline: the server's last verdict on that question, for that identity alone.

use serde_json::{Value, json};

use crate::harness::http::{Client, JSON, PROTOBUF};
use crate::harness::site::Site;
use crate::harness::wait::eventually;

const TOKEN_REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";
const ACCESS_REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
const SELF_REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";
const POD_NAME: &str = "authentication.kubernetes.io/pod-name";

fn pod(site: &Site, account: &str) -> Client {
    site.local.bearer(&site.token(account))
}

fn may(verb: &str) -> Value {
    json!({"spec": {"resourceAttributes": {"verb": verb, "resource": "configmaps"}}})
}

/// As kubelet asks about a scraper.
fn access(user: &str, credential: &str, pod: &str) -> Value {
    let mut review = may("get");
    review["spec"]["user"] = user.into();
    review["spec"]["extra"] = json!({CREDENTIAL_ID: [credential], POD_NAME: [pod]});
    review
}

#[test]
fn kubelets_reviews_get_their_last_verdicts_after_a_power_cut_in_either_encoding() {
    let mut site = Site::stock();
    let (scraper, stranger) = (site.add_account("scraper"), site.add_account("stranger"));
    site.grant(&scraper);
    let token = site.token("scraper");
    let of_token =
        |token: &str, audiences: &[&str]| json!({"spec": {"token": token, "audiences": audiences}});
    let admin = site.admin.clone();
    // The server's reply has the spec, and so serves as a request.
    let ask = |client: &Client, form: &str, path: &str, review: &Value| {
        let body = admin.with("accept", form).post(path, review).body;
        client
            .with("accept", &format!("{form},{JSON}"))
            .send("POST", path, form, &body)
    };
    let asked = [
        (TOKEN_REVIEWS, of_token(&token, &[])),
        (ACCESS_REVIEWS, access(&scraper, "first", "a")),
        (ACCESS_REVIEWS, access(&stranger, "first", "a")),
    ];
    let verdicts = |client: &Client| {
        [JSON, PROTOBUF].map(|form| {
            asked
                .each_ref()
                .map(|(path, review)| ask(client, form, path, review).ok()["status"].take())
        })
    };
    let online = verdicts(&site.local);
    let [authenticated, allowed, denied] = &online[1];
    assert_eq!(authenticated["user"]["username"], scraper);
    assert_eq!([&allowed["allowed"], &denied["allowed"]], [true, false]);
    site.local
        .post(TOKEN_REVIEWS, &of_token("made-up", &[]))
        .ok();
    let other = pod(&site, "scraper");
    other.get("/version").ok();

    site.reboot_offline();
    assert_eq!(verdicts(&site.local), online);
    for form in [JSON, PROTOBUF] {
        let renewed = ask(
            &site.local,
            form,
            ACCESS_REVIEWS,
            &access(&scraper, "second", "a"),
        );
        assert!(renewed.headers["warning"].contains("stored answer"));
        assert_eq!(renewed.ok()["kind"], "SubjectAccessReview");
        for (path, review) in [
            (ACCESS_REVIEWS, access(&scraper, "first", "b")),
            (TOKEN_REVIEWS, of_token(&token, &["another"])),
            (TOKEN_REVIEWS, of_token("made-up", &[])),
        ] {
            ask(&site.local, form, path, &review).refused(503);
        }
        ask(&other, form, asked[0].0, &asked[0].1).refused(503);
    }
}

#[test]
fn a_verdict_follows_the_server_and_goes_with_the_right_to_ask() {
    let mut site = Site::stock();
    let user = site.add_account("app");
    site.grant(&user);
    let app = pod(&site, "app");
    let allowed = |verb| app.post(SELF_REVIEWS, &may(verb)).ok()["status"]["allowed"].take();
    let of_another = access("somebody", "first", "a");
    assert_eq!(allowed("list"), true);
    app.post(ACCESS_REVIEWS, &of_another).ok();
    site.reboot_offline();
    assert_eq!(allowed("list"), true);
    app.post(ACCESS_REVIEWS, &of_another).ok();
    app.post(SELF_REVIEWS, &may("delete")).refused(503);

    site.heal();
    site.revoke(&user);
    eventually("the right has gone", || allowed("list") == false);
    app.post(ACCESS_REVIEWS, &of_another).refused(403);
    site.reboot_offline();
    assert_eq!(allowed("list"), false);
    app.post(ACCESS_REVIEWS, &of_another).refused(503);
}

#[test]
fn a_pod_that_asks_without_end_pushes_out_only_its_own_verdicts() {
    let site = Site::stock();
    let [modest, greedy] = ["modest", "greedy"].map(|account| {
        site.add_account(account);
        pod(&site, account)
    });
    modest.post(SELF_REVIEWS, &may("list")).ok();
    let questions = Vec::from_iter((0..1500).map(|count| may(&format!("verb-{count}"))));
    for question in &questions {
        greedy.post(SELF_REVIEWS, question).ok();
    }
    modest.post(SELF_REVIEWS, &may("get")).ok();
    site.cut();
    for verb in ["list", "get"] {
        modest.post(SELF_REVIEWS, &may(verb)).ok();
    }
    let kept = questions
        .iter()
        .filter(|it| greedy.post(SELF_REVIEWS, it).status == 201);
    assert!((1..1300).contains(&kept.count()));
}
