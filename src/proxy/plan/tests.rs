//! Each case is a request, what is stored and what the server says; and every step that follows.

use super::*;

const LIST: &str = "/api/v1/configmaps";
const ANY_LIST: &str = "/api/v1/configmaps?resourceVersion=0";
const SHARED: &str = "/api/v1/services?resourceVersion=0";
const GET: &str = "/api/v1/namespaces/a/configmaps/b";

/// The steps are played against this. Its views are at version 10, last changed at 8, and have events since 5.
#[derive(Clone, Copy)]
struct World {
    online: bool,
    token: Token,
    view: ViewFacts,
    /// The sources that hold rows.
    stored: &'static [Source],
    allowed: bool,
    /// What the server answers for the shared view, and for any other.
    server: [u16; 2],
}

const ONLINE: World = World {
    online: true,
    token: Token::None,
    view: ViewFacts::ABSENT,
    stored: &[Source::Shared, Source::Own],
    allowed: true,
    server: [200; 2],
};
const OFFLINE: World = World {
    online: false,
    ..ONLINE
};

impl World {
    fn with(mut self, change: fn(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn play(mut self, request: &str) -> String {
        let (method, uri) = request.split_once(' ').unwrap_or(("GET", request));
        let head = hyper::Request::builder().method(method).uri(uri).body(());
        let request = RequestInfo::parse(&head.unwrap().into_parts().0);
        let (mut last, mut steps) = (Outcome::Arrived, Vec::new());
        loop {
            let link = Link {
                caller: self.online,
                node: self.online,
            };
            let now = Situation {
                request: &request,
                too_long: false,
                token: self.token,
                link,
                view: self.view,
            };
            let (name, outcome) = self.take(plan(&now, last), uri.contains("/services"));
            steps.push(name);
            match outcome {
                Some(outcome) => last = outcome,
                None => return steps.join(", "),
            }
        }
    }

    fn take(&mut self, step: Step, is_shared: bool) -> (String, Option<Outcome>) {
        let loaded = Outcome::Loaded {
            version: 10,
            changed: 8,
        };
        let code = self.server[usize::from(self.view.source != Source::Shared)];
        let failure = Failure::Refused(status::json_reply(code.try_into().unwrap(), "").into());
        let answered = |loaded| match code {
            200 => loaded,
            503 => Some(Outcome::Unconfirmed(Unconfirmed::NoAnswer(failure))),
            _ => Some(Outcome::Unconfirmed(Unconfirmed::Refused(failure))),
        };
        let is_stored = |source| self.stored.contains(&source);
        let (name, outcome) = match step {
            Step::Open(Source::Shared) if !is_shared => ("", Some(Outcome::NoView(Source::Shared))),
            Step::Open(Source::Shared) => ("shared", self.open(Source::Shared)),
            Step::Open(source) => ("own", self.open(source)),
            Step::PauseSharing => ("pause sharing", self.open(Source::Own)),
            Step::Widen(_) if is_stored(Source::Wider) => ("wider", self.open(Source::Wider)),
            Step::Widen(reply) | Step::End(End::Refuse(reply)) => {
                return (reply.status().as_str().into(), None);
            }
            Step::Authorize(_) => ("authorize", Some(Outcome::Authorized(self.allowed))),
            Step::AwaitLink(startup_timeout) => {
                let is_full = matches!(startup_timeout, StartupTimeout::Full);
                let waited = Outcome::Waited(startup_timeout, Failure::Link("down".into()));
                (if is_full { "wait" } else { "" }, Some(waited))
            }
            Step::Confirm { want, .. } if want.latest => ("confirm latest", answered(Some(loaded))),
            Step::Confirm { .. } => ("confirm", answered(Some(loaded))),
            Step::Fetch { .. } => ("fetch", answered(None)),
            Step::LoadStored { cause, .. } if !is_stored(self.view.source) => {
                ("", Some(Outcome::Unavailable(Unavailable::Absent, cause)))
            }
            Step::LoadStored { .. } => ("stored", self.view.is_stored.then_some(loaded)),
            Step::CheckVersion(at) => ("check", Some(Outcome::Checked(at, at < 100))),
            Step::ServeList { .. } | Step::ServeWatch { .. } => ("serve", None),
            Step::End(End::Forward) => ("forward", None),
            Step::End(End::ForwardAndFollow) => ("forward and follow", None),
            Step::End(End::Uncovered(_)) => ("uncovered", None),
            Step::End(End::Write) => ("write", None),
        };
        (name.into(), outcome)
    }

    fn open(&mut self, source: Source) -> Option<Outcome> {
        let is_stored = self.stored.contains(&source);
        let version = is_stored.then_some(10);
        self.view = ViewFacts {
            source,
            is_stored,
            version,
            origin: 5,
            ..self.view
        };
        Some(Outcome::Opened)
    }
}

#[track_caller]
fn check<const N: usize>(cases: [(&str, World, &str); N]) {
    for (at, (request, world, expected)) in cases.into_iter().enumerate() {
        let steps = world.play(request);
        let steps = Vec::from_iter(steps.split(", ").filter(|step| !step.is_empty()));
        assert_eq!(steps.join(", "), expected, "case {at}: {request}");
    }
}

#[test]
#[rustfmt::skip]
fn what_is_never_stored_goes_to_the_server() {
    check([
        ("/apis/coordination.k8s.io/v1/namespaces/a/leases/b", OFFLINE, "uncovered"),
        ("/apis/coordination.k8s.io/v1/leases?watch=true", ONLINE, "uncovered"),
        ("PUT /apis/coordination.k8s.io/v1/namespaces/a/leases/b", ONLINE, "forward"),
        ("PUT /api/v1/namespaces/a/configmaps/b", ONLINE, "write"),
        ("/api/v1/configmaps?continue=x", ONLINE.with(|it| it.token = Token::Servers), "forward"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_get_is_the_servers_to_answer_while_it_can() {
    check([
        (GET, ONLINE, "fetch"),
        (GET, ONLINE.with(|it| it.server = [503; 2]), "fetch, stored"),
        (GET, ONLINE.with(|it| (it.server, it.stored) = ([503; 2], &[])), "fetch, 503"),
        (GET, OFFLINE, "stored"),
        (GET, OFFLINE.with(|it| it.stored = &[]), "wait, 503"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_list_is_served_from_a_view_that_the_server_has_confirmed() {
    let exact = "/api/v1/configmaps?resourceVersion=7&resourceVersionMatch=Exact";
    check([
        (LIST, ONLINE, "own, confirm latest, serve"),
        (ANY_LIST, ONLINE, "own, confirm, serve"),
        (ANY_LIST, ONLINE.with(|it| it.stored = &[]), "own, wait, confirm, serve"),
        (ANY_LIST, ONLINE.with(|it| it.view.is_outdated = true), "own, confirm latest, serve"),
        (ANY_LIST, ONLINE.with(|it| it.server = [503; 2]), "own, confirm, stored, serve"),
        (ANY_LIST, ONLINE.with(|it| it.server = [403; 2]), "own, confirm, 403"),
        (ANY_LIST, ONLINE.with(|it| it.server = [400; 2]), "own, confirm, forward"),
        (ANY_LIST, ONLINE.with(|it| (it.server, it.view.for_boot) = ([400; 2], true)), "own, confirm, 400"),
        ("/api/v1/configmaps?limit=1", ONLINE.with(|it| it.view.is_large_and_recent = true), "own, forward"),
        ("/api/v1/configmaps?resourceVersion=11", ONLINE, "own, confirm latest, 504"),
        (exact, ONLINE, "own, forward"),
        (exact, ONLINE.with(|it| it.view.for_boot = true), "own, confirm, 410"),
    ]);
}

#[test]
#[rustfmt::skip]
fn offline_a_list_is_what_is_stored_or_follows_from_it() {
    check([
        (LIST, OFFLINE, "own, stored, serve"),
        (LIST, OFFLINE.with(|it| it.stored = &[Source::Wider]), "own, wait, wider, stored, serve"),
        (LIST, OFFLINE.with(|it| it.stored = &[]), "own, wait, 503"),
        (LIST, ONLINE.with(|it| (it.server, it.stored) = ([503; 2], &[Source::Wider])), "own, wait, confirm latest, 503"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_shared_view_answers_whoever_may_read_it_and_gives_way_to_their_own() {
    let narrow = "/api/v1/namespaces/a/services?resourceVersion=0";
    check([
        (SHARED, ONLINE, "shared, authorize, confirm, serve"),
        (SHARED, ONLINE.with(|it| it.allowed = false), "shared, authorize, own, confirm, serve"),
        (SHARED, ONLINE.with(|it| it.server = [403, 200]), "shared, authorize, confirm, pause sharing, confirm, serve"),
        (SHARED, ONLINE.with(|it| it.view.sharing_paused = true), "shared, own, confirm, serve"),
        (SHARED, ONLINE.with(|it| it.view.outdated_for_client = true), "shared, own, confirm, serve"),
        (narrow, ONLINE, "shared, own, confirm, serve"),
        (narrow, ONLINE.with(|it| it.view.is_followed = true), "shared, authorize, confirm, serve"),
        (SHARED, OFFLINE, "shared, authorize, stored, serve"),
        (SHARED, OFFLINE.with(|it| it.view.own_view_prevails = true), "shared, own, stored, serve"),
        (SHARED, OFFLINE.with(|it| it.stored = &[Source::Own]), "shared, authorize, wait, own, stored, serve"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_watch_has_no_gaps_or_it_is_not_served() {
    let [old, kept, ahead, future] = [3, 7, 12, 100].map(|at| format!("{LIST}?watch=true&resourceVersion={at}"));
    let wider = OFFLINE.with(|it| it.stored = &[Source::Wider]);
    check([
        (&kept, ONLINE, "own, confirm, serve"),
        (&old, ONLINE, "own, confirm, forward and follow"),
        (&old, ONLINE.with(|it| it.view.for_boot = true), "own, confirm, serve"),
        (&ahead, ONLINE, "own, confirm, check, serve"),
        (&future, ONLINE, "own, confirm, check, 410"),
        (&kept, ONLINE.with(|it| it.server = [403; 2]), "own, confirm, uncovered"),
        (&kept, ONLINE.with(|it| it.view.is_table = true), "own, forward"),
        (&future, OFFLINE, "own, stored, serve"),
        (&ahead, wider, "own, wait, wider, stored, serve"),
        (&kept, wider, "own, wait, wider, stored, 410"),
    ]);
}
