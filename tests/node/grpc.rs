//! As much gRPC and protobuf as kubelet's plugins need.

use std::path::Path;

use bytes::Bytes;
use hyper::{HeaderMap, Request, Response};
use tokio::net::UnixStream;

/// Answers each call from its method's name and its message. `ListAndWatch` stays open after that.
pub async fn serve(
    stream: UnixStream,
    answer: impl Fn(&str, &[u8]) -> Vec<u8> + Clone + Send + 'static,
) -> Result<(), h2::Error> {
    let mut connection = h2::server::handshake(stream).await?;
    while let Some((mut request, mut respond)) = connection.accept().await.transpose()? {
        let answer = answer.clone();
        tokio::spawn(async move {
            let mut asked = Vec::new();
            while let Some(data) = request.body_mut().data().await {
                asked.extend(data?);
            }
            let method = request.uri().path().rsplit('/').next().unwrap();
            let head = Response::builder().header("content-type", "application/grpc");
            let mut body = respond.send_response(head.body(()).unwrap(), false)?;
            body.send_data(Bytes::from(message(&answer(method, &asked[5..]))), false)?;
            if method == "ListAndWatch" {
                std::future::pending::<()>().await;
            }
            body.send_trailers(HeaderMap::from_iter([(
                "grpc-status".parse().unwrap(),
                0.into(),
            )]))
        });
    }
    Ok(())
}

/// `None` unless the call succeeds.
pub async fn call(socket: &Path, method: &str, request: &[u8]) -> Option<()> {
    let (mut client, connection) = h2::client::handshake(UnixStream::connect(socket).await.ok()?)
        .await
        .ok()?;
    tokio::spawn(connection);
    let head = Request::post(format!("http://localhost{method}"))
        .header("content-type", "application/grpc");
    let (reply, mut body) = client.send_request(head.body(()).unwrap(), false).ok()?;
    body.send_data(Bytes::from(message(request)), true).ok()?;
    let mut reply = reply.await.ok()?.into_body();
    while reply.data().await.transpose().ok()?.is_some() {}
    (reply.trailers().await.ok()??["grpc-status"] == "0").then_some(())
}

pub fn message(protobuf: &[u8]) -> Vec<u8> {
    [&[0], &(protobuf.len() as u32).to_be_bytes()[..], protobuf].concat()
}

/// A length-delimited protobuf field of under 128 bytes.
pub fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    [&[number << 3 | 2, value.len() as u8], value].concat()
}
