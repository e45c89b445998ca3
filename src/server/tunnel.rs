//! Carries an upgraded connection, as for `exec`.

use std::io;

use tokio::io::{AsyncWriteExt, copy, sink, split};

use super::http::Socket;

/// The server closes its socket when a command ends, so a client's next ping fails. Unlike
/// `copy_bidirectional`, this still delivers the output that has arrived.
pub async fn carry(client: Box<dyn Socket>, server: impl Socket) -> io::Result<()> {
    let (mut from_client, mut to_client) = split(client);
    let (mut from_server, mut to_server) = split(server);
    let up = async {
        let _ = copy(&mut from_client, &mut to_server).await;
        let _ = to_server.shutdown().await;
        // To close a socket with unread bytes would reset it.
        copy(&mut from_client, &mut sink()).await
    };
    let down = async {
        copy(&mut from_server, &mut to_client).await?;
        to_client.shutdown().await
    };
    tokio::try_join!(up, down).map(drop)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, duplex};

    use super::*;

    #[tokio::test]
    async fn output_is_delivered_whole_after_the_server_has_stopped_listening() {
        let ((mut client, near), (far, mut server)) = (duplex(64), duplex(1 << 20));
        let output = vec![7; 100_000];
        server.write_all(&output).await.unwrap();
        drop(server);
        let tunnel = tokio::spawn(carry(Box::new(near), far));
        client.write_all(&[1; 1000]).await.unwrap();
        let mut delivered = Vec::new();
        client.read_to_end(&mut delivered).await.unwrap();
        assert_eq!(delivered, output);
        drop(client);
        tunnel.await.unwrap().unwrap();
    }
}
