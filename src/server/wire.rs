//! Writes an HTTP/1.1 response to a socket, with no buffer of its own.

use std::future::pending;
use std::io::{self, Cursor};
use std::pin::pin;
use std::time::SystemTime;

use bytes::Buf;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::Body as _;
use hyper::header::{CONTENT_LENGTH, DATE, HeaderValue, TRANSFER_ENCODING};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::http::ends_an_event;
use crate::api::body::Body;

pub fn encode_head(head: Response<()>) -> Vec<u8> {
    let mut out = format!("HTTP/1.1 {}\r\n", head.status()).into_bytes();
    for (name, value) in head.headers() {
        out.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    out.extend(b"\r\n");
    out
}

/// The line that begins a chunk. `format!` would cost each event an allocation.
fn chunk_size(mut size: usize) -> impl Buf {
    let mut line = Cursor::new(*b"0000000000000000\r\n");
    for at in (0..16).rev() {
        line.get_mut()[at] = b"0123456789abcdef"[size % 16];
        line.set_position(at as u64);
        size /= 16;
        if size == 0 {
            break;
        }
    }
    line
}

/// Returns when the client has gone. One that has sent its next request is still there.
pub async fn hung_up(stream: &TcpStream) -> io::Error {
    match stream.peek(&mut [0]).await {
        Ok(0) => io::ErrorKind::ConnectionAborted.into(),
        Ok(_) => pending().await,
        Err(cause) => cause,
    }
}

/// A watch is given `stopping`, and ends when that is set. In the middle of an event it breaks off instead.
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
        let mut stopped = pin!(async {
            match &mut stopping {
                Some(stopping) => drop(stopping.changed().await),
                None => pending().await,
            }
        });
        let mut is_whole = true;
        loop {
            let frame = tokio::select! {
                biased;
                () = &mut stopped => match is_whole {
                    true => None,
                    false => return Err(io::ErrorKind::ConnectionAborted.into()),
                },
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
                is_whole = ends_an_event(&data);
                let mut chunk = chunk_size(data.len()).chain(data).chain(&b"\r\n"[..]);
                stream.write_all_buf(&mut chunk).await?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::super::http::tests::{ENDINGS, idle_after};
    use super::*;

    #[tokio::test]
    async fn a_stop_writes_the_last_chunk_only_between_events() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (sent, is_clean) in ENDINGS {
            let mut client = TcpStream::connect(listener.local_addr().unwrap())
                .await
                .unwrap();
            let mut socket = listener.accept().await.unwrap().0;
            let (stop, mut stopping) = watch::channel(false);
            tokio::spawn(async move {
                write_response(&mut socket, idle_after(sent), Some(&mut stopping)).await
            });
            let mut received = Vec::new();
            while !received.ends_with(format!("{sent}\r\n").as_bytes()) {
                received.push(client.read_u8().await.unwrap());
            }
            stop.send_replace(true);
            client.read_to_end(&mut received).await.unwrap();
            assert_eq!(received.ends_with(b"0\r\n\r\n"), is_clean, "{sent}");
        }
    }

    #[test]
    fn a_chunks_size_is_in_hexadecimal() {
        for size in [1, 15, 16, 0xabc, 1 << 20, usize::MAX] {
            let mut line = chunk_size(size);
            assert_eq!(
                line.copy_to_bytes(line.remaining()),
                format!("{size:x}\r\n")
            );
        }
    }
}
