//! Writes an HTTP/1.1 response to a socket, with no buffer of its own.

use std::future::pending;
use std::io;
use std::time::SystemTime;

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::Body as _;
use hyper::header::{CONTENT_LENGTH, DATE, HeaderValue, TRANSFER_ENCODING};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::api::body::Body;

pub fn encode_head(head: Response<()>) -> Vec<u8> {
    let mut out = format!("HTTP/1.1 {}\r\n", head.status()).into_bytes();
    for (name, value) in head.headers() {
        out.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    out.extend(b"\r\n");
    out
}

/// Returns when the client has gone. One that has sent its next request is still there.
pub async fn hung_up(stream: &TcpStream) -> io::Error {
    match stream.peek(&mut [0]).await {
        Ok(0) => io::ErrorKind::ConnectionAborted.into(),
        Ok(_) => pending().await,
        Err(cause) => cause,
    }
}

/// With `stopping`, it ends cleanly at any point when that is set, as only a watch may.
pub fn write_response<'a>(
    stream: &'a mut TcpStream,
    response: Response<Body>,
    mut stopping: Option<&'a mut watch::Receiver<bool>>,
) -> impl Future<Output = io::Result<()>> + 'a {
    // Done before the future is made, which would otherwise have room for all of this.
    let (mut head, mut body) = response.into_parts();
    let length = body.size_hint().exact().filter(|_| stopping.is_none());
    head.headers.remove(CONTENT_LENGTH);
    match length {
        Some(length) => head.headers.insert(CONTENT_LENGTH, length.into()),
        None => (head.headers).insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
    };
    let now = httpdate::fmt_http_date(SystemTime::now().max(SystemTime::UNIX_EPOCH));
    if let Ok(now) = now.parse() {
        head.headers.entry(DATE).or_insert(now);
    }
    let head = encode_head(Response::from_parts(head, ()));
    async move {
        stream.write_all(&head).await?;
        drop(head);
        loop {
            let frame = tokio::select! {
                biased;
                Some(_) = async { Some(stopping.as_mut()?.changed().await) } => None,
                cause = hung_up(stream) => return Err(cause),
                frame = body.frame() => frame,
            };
            let Some(frame) = frame else {
                let end = if length.is_none() { "0\r\n\r\n" } else { "" };
                return stream.write_all(end.as_bytes()).await;
            };
            let frame = frame.map_err(io::Error::other)?;
            let data = frame.into_data().unwrap_or_default();
            if length.is_some() {
                stream.write_all(&data).await?;
            } else if !data.is_empty() {
                let size = Bytes::from(format!("{:x}\r\n", data.len()));
                let mut chunk = size.chain(data).chain(&b"\r\n"[..]);
                stream.write_all_buf(&mut chunk).await?;
            }
        }
    }
}
