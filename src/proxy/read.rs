//! Takes the planner's steps for a get, a list or a watch.

use super::plan::{End, Outcome, Situation, Step, Token, plan};
use super::{Answer, Proxy};
use crate::api::body::Reply;
use crate::api::request::{Collection, Get, RequestInfo, Start, Subject};
use crate::api::status;
use crate::auth::Caller;
use crate::cache::{
    Content, Fetch, Read, Source, Unavailable, Unconfirmed, ViewFacts, Watcher, recall,
};
use crate::render::{ContinueToken, Reader};
use crate::upstream::{Outgoing, StartupTimeout};

pub fn token(info: &RequestInfo) -> Token {
    match (info, own_token(info)) {
        (_, Some(token)) => Token::Ours {
            shared: token.is_of_shared_view(),
        },
        (RequestInfo::List(list), None) if list.continue_token.is_some() => Token::Servers,
        _ => Token::None,
    }
}

fn own_token(info: &RequestInfo) -> Option<ContinueToken> {
    match info {
        RequestInfo::List(list) => ContinueToken::parse(list.continue_token.as_deref()?),
        _ => None,
    }
}

pub async fn get(
    proxy: &Proxy,
    reader: &Reader,
    get: &Get,
    request: Outgoing,
    mut now: Situation<'_>,
    mut step: Step,
) -> Reply {
    let (cache, caller) = (&proxy.cache, &reader.caller);
    let mut fetch = Fetch::new(cache, caller, get, request);
    let reply = loop {
        let outcome = match step {
            Step::AwaitLink(startup_timeout) => await_link(proxy, caller, startup_timeout).await,
            Step::Fetch { patient } => match fetch.reply(patient).await {
                Some(Ok(reply)) => break reply,
                Some(Err(failure)) => Outcome::Unconfirmed(Unconfirmed::NoAnswer(failure)),
                None => Outcome::Overdue,
            },
            Step::LoadStored { cause, .. } => match recall::get(cache, &caller.identity, get).await
            {
                Some(reply) => break reply,
                None => Outcome::Unavailable(Unavailable::Absent, cause),
            },
            Step::End(End::Refuse(reply)) => break *reply,
            step => break status::unavailable(&format!("a get cannot take the step {step:?}")),
        };
        now.link = proxy.link(caller);
        step = plan(&now, outcome);
    };
    match &get.subject {
        Subject::Object(target) => proxy.renderer.object(reader, target, reply).await,
        Subject::Discovery(_) => reply,
    }
}

/// An error is how the request leaves the cache, with what keeps its view followed.
pub async fn collection(
    proxy: &Proxy,
    reader: &Reader,
    asked: &Collection,
    mut now: Situation<'_>,
    mut step: Step,
) -> Result<Answer, (End, Option<Watcher>)> {
    let (client, token) = (&reader.caller, own_token(now.request).map(Box::new));
    let page = token.as_deref().map(ContinueToken::page);
    let open = |source| Box::pin(Read::open(&proxy.cache, client, asked, page, source));
    let mut current: Option<Read> = None;
    loop {
        let outcome = match (step, &mut current) {
            (Step::Open(source), current) => {
                *current = open(source).await;
                current
                    .as_ref()
                    .map_or(Outcome::NoView(source), |_| Outcome::Opened)
            }
            (Step::PauseSharing, current) => {
                current.take().inspect(Read::pause_sharing);
                step = Step::Open(Source::Own);
                continue;
            }
            (Step::Widen(otherwise), current) => {
                let wider = open(Source::Wider).await;
                *current = Some(wider.ok_or((End::Refuse(otherwise), None))?);
                Outcome::Opened
            }
            (Step::Authorize(verb), Some(read)) => {
                Outcome::Authorized(Box::pin(read.authorize(verb)).await)
            }
            (Step::AwaitLink(startup_timeout), Some(read)) => {
                let waited = Box::pin(await_link(proxy, read.caller(), startup_timeout)).await;
                read.choose_media_type(proxy.link(read.caller()).caller);
                waited
            }
            (Step::Confirm { want, follow }, Some(read)) => {
                if follow {
                    read.follow();
                }
                let confirmed = read.confirm(want).await;
                confirmed.map_or_else(Outcome::Unconfirmed, loaded)
            }
            (Step::LoadStored { cause, state }, Some(read)) => {
                let stored = Box::pin(read.load_stored(state)).await;
                stored.map_or_else(|why| Outcome::Unavailable(why, cause), loaded)
            }
            (Step::CheckVersion(version), Some(read)) => {
                Outcome::Checked(version, Box::pin(read.server_has_reached(version)).await)
            }
            (step @ (Step::ServeList { .. } | Step::ServeWatch { .. }), current) => {
                let serving = serve(proxy, reader, &now, token.as_deref(), current.take(), step);
                match Box::pin(serving).await {
                    Some(answer) => return Ok(answer),
                    None => Outcome::Unreadable,
                }
            }
            (Step::End(end), current) => {
                return Err((end, current.take().and_then(Read::into_watcher)));
            }
            _ => return Err((End::Forward, None)),
        };
        now.link = proxy.link(client);
        now.view = current.as_ref().map_or(ViewFacts::ABSENT, Read::facts);
        step = plan(&now, outcome);
    }
}

async fn await_link(proxy: &Proxy, caller: &Caller, startup_timeout: StartupTimeout) -> Outcome {
    let longest = proxy.cache.cluster.startup_timeout(startup_timeout);
    proxy.upstream.is_online(&caller.credential, longest).await;
    Outcome::Waited(startup_timeout, proxy.upstream.unavailable_reason().into())
}

fn loaded(content: &Content) -> Outcome {
    Outcome::Loaded {
        version: content.head.version,
        changed: content.head.changed,
    }
}

/// `None` if the rows cannot be read.
async fn serve(
    proxy: &Proxy,
    reader: &Reader,
    now: &Situation<'_>,
    token: Option<&ContinueToken>,
    read: Option<Read<'_>>,
    step: Step,
) -> Option<Answer> {
    match (step, now.request) {
        (Step::ServeList { at }, RequestInfo::List(list)) => {
            let listing = read?.into_list(at).await?;
            let response = proxy.renderer.list(reader, list, listing, token).await?;
            Some(Answer::Response(response))
        }
        (Step::ServeWatch { cursor }, RequestInfo::Watch(watch)) => {
            let state = matches!(watch.start, Start::State { .. });
            let (watcher, listing) = read?.into_watch(cursor, state, now.is_online()).await?;
            let response = proxy.renderer.watch(reader, watch, watcher, listing).await;
            Some(Answer::Watch(response))
        }
        _ => None,
    }
}
