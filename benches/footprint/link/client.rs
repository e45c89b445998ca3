//! One request as client-go makes it. Its reply is read only after the clock has stopped.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::HeaderMap;

use super::stock::ConfigMap;
use crate::harness::multiplexed::Failure;
use crate::harness::reflector::Program;
use crate::harness::wire::{Encoding, unzipped};

const RETRIES: usize = 10;

pub struct Reply {
    headers: HeaderMap,
    body: Bytes,
    pub asked: Instant,
    /// When its last byte came.
    pub arrived: Instant,
}

pub async fn get(program: Arc<Program>, path: String) -> Result<Reply, Failure> {
    request(program, "GET", path, Bytes::new()).await
}

/// Asks again after any failure, for ever.
pub async fn get_persistently(program: Arc<Program>, path: String) -> Result<Reply, Failure> {
    loop {
        if let Ok(reply) = get(program.clone(), path.clone()).await {
            return Ok(reply);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// It obeys `Retry-After`, and takes any other refusal as a failure.
pub async fn request(
    program: Arc<Program>,
    method: &'static str,
    path: String,
    body: Bytes,
) -> Result<Reply, Failure> {
    let asked = Instant::now();
    for _ in 0..=RETRIES {
        let (head, reply) = (program.send(method, &path, body.clone()).await?).into_parts();
        let (reply, arrived) = (reply.collect().await?, Instant::now());
        if head.status.is_success() {
            return Ok(Reply {
                headers: head.headers,
                body: reply.to_bytes(),
                asked,
                arrived,
            });
        }
        let pause = (head.headers.get("retry-after")).ok_or(head.status.to_string())?;
        tokio::time::sleep(Duration::from_secs(pause.to_str()?.parse()?)).await;
    }
    Err(format!("refused {} times", RETRIES + 1).into())
}

impl Reply {
    pub fn seconds(&self) -> f64 {
        (self.arrived - self.asked).as_secs_f64()
    }

    pub fn content(&self) -> Result<Bytes, String> {
        unzipped(&self.headers, self.body.clone()).map_err(|error| error.to_string())
    }

    pub fn encoding(&self) -> Encoding {
        Encoding::of(&self.headers)
    }

    /// Whether it holds the present value of each.
    pub fn holds(&self, objects: &[ConfigMap]) -> Result<bool, String> {
        let content = self.content()?;
        let is_there = |it: &ConfigMap| memchr::memmem::find(&content, it.value.as_bytes());
        Ok(objects.iter().all(|it| is_there(it).is_some()))
    }

    /// Its time, if it holds that object.
    pub fn checked(&self, object: &ConfigMap) -> Result<f64, String> {
        let right = self.holds(std::slice::from_ref(object))?;
        right.then(|| self.seconds()).ok_or("wrong content".into())
    }

    /// Its time, if it is a list of just those.
    pub fn checked_list(&self, objects: &[ConfigMap]) -> Result<f64, String> {
        let (_, items) = (self.encoding().list(&self.content()?)).ok_or("not a list")?;
        let right = items == objects.len() && self.holds(objects)?;
        right.then(|| self.seconds()).ok_or("wrong content".into())
    }
}
