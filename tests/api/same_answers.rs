//! Generated requests get the same status, objects and errors from the agent as from the server.
//!
//! The long form: `HOLDFAST_SEED=2 HOLDFAST_REQUESTS=4000 tests/run api same_answers --nocapture`.

mod answer;
mod fixture;
mod request;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::Value;

use crate::harness::settings::{seed, setting};
use answer::{Answer, Pending};
use fixture::Fixture;
use request::Request;

/// Watches run to their timeout while later requests are made, this many at a time.
const OPEN_WATCHES: usize = 100;
const DIFFERENCES_SHOWN: usize = 10;

/// No filter knows it, and it tells which requests reached the server as they were.
fn user_agent(number: u64) -> String {
    format!("generated/{number}")
}

struct Trial {
    number: u64,
    request: Request,
    sent: [Pending; 2],
}

impl Trial {
    fn begin(fixture: &Fixture, number: u64, request: Request, seconds: u32) -> Self {
        let caller = &fixture.callers[request.caller];
        let local = caller.local.with("user-agent", &user_agent(number));
        let sent = [&local, &caller.direct].map(|client| Pending::send(client, &request, seconds));
        Self {
            number,
            request,
            sent,
        }
    }

    /// The agent's answer, and the server's.
    fn finish(self, fixture: &Fixture) -> (u64, Request, [Answer; 2]) {
        let mut answers = self.sent.map(|sent| sent.answer(&self.request));
        let mut request = self.request;
        // On a busy machine, a second can pass before either side has sent all that it has.
        if answers[0].is_cut_short_of(&answers[1]) || answers[1].is_cut_short_of(&answers[0]) {
            let again = Self::begin(fixture, self.number, request, 10);
            request = again.request;
            answers = again.sent.map(|sent| sent.answer(&request));
        }
        (self.number, request, answers)
    }
}

#[test]
fn generated_requests_get_the_servers_own_answers() {
    let seed = seed();
    let count = setting("HOLDFAST_REQUESTS", 500) as u64;
    let mut rng = fastrand::Rng::with_seed(seed);
    let fixture = Fixture::build(&mut rng);

    let (mut statuses, mut served) = (BTreeMap::<u16, u64>::new(), Vec::new());
    let (mut differences, mut expired) = (Vec::new(), 0);
    let mut judge = |trial: Trial| {
        let (number, request, [ours, theirs]) = trial.finish(&fixture);
        *statuses.entry(theirs.status).or_default() += 1;
        if ours == theirs {
            served.extend(ours.has_objects().then_some(number));
        } else if (request.resumes_before(fixture.settled)
            || (request.is_exact() && request.is_for_kubelet()))
            && ours.is_gone()
            && theirs.status == 200
        {
            // Stated exceptions: a view keeps fewer events than the server, and kubelet is shown
            // no state but the one on flash.
            expired += 1;
        } else {
            let caller = fixture.callers[request.caller].name;
            differences.push(format!(
                "request {number}, as {caller}: {request}\n{}",
                ours.contrast(&theirs)
            ));
        }
        differences.len() < DIFFERENCES_SHOWN
    };
    let mut open = VecDeque::new();
    for number in 0..count {
        let trial = Trial::begin(&fixture, number, Request::generate(&mut rng, &fixture), 1);
        let due = if matches!(trial.sent, [Pending::Whole(_), Pending::Whole(_)]) {
            Some(trial)
        } else {
            open.push_back(trial);
            (open.len() > OPEN_WATCHES).then(|| open.pop_front().unwrap())
        };
        if due.is_some_and(|trial| !judge(trial)) {
            break;
        }
    }
    open.into_iter().all(judge);
    assert!(
        differences.is_empty(),
        "HOLDFAST_SEED={seed}\n\n{}",
        differences.join("\n\n")
    );

    // An agent that forwarded everything would pass so far, as would requests that all fail alike.
    let audit: Vec<Value> = (fixture.callers.iter())
        .flat_map(|caller| fixture.site.cluster.requests_by(&caller.user))
        .collect();
    let seen: BTreeSet<_> = (audit.iter())
        .filter_map(|event| event["userAgent"].as_str())
        .collect();
    let (forwarded, replica): (Vec<u64>, Vec<u64>) =
        (served.iter()).partition(|&&number| seen.contains(&*user_agent(number)));
    let (forwarded, replica) = (forwarded.len() as u64, replica.len() as u64);
    let summary = format!(
        "HOLDFAST_SEED={seed}: {count} requests, by status {statuses:?}. Of the answers with objects, \
         {replica} came from the replica and {forwarded} were forwarded. {expired} asked for a past that it does not keep."
    );
    println!("{summary}");
    assert!(replica > count / 8 && forwarded > 0, "{summary}");
    for status in [200, 400, 403, 404, 422] {
        assert!(statuses.contains_key(&status), "no {status}. {summary}");
    }
}
