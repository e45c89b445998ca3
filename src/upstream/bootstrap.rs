//! A client for joining the cluster, which uses other credentials than the node's.

use hyper::header::AUTHORIZATION;
use tokio::time::timeout;

use super::server::{Pool, Server};
use super::tls::Tls;
use super::{Outgoing, Payload, TlsError, Upstream, UpstreamError};
use crate::api::body::Reply;
use crate::certs::Credentials;

/// It has its own connections, which do not affect the link's health, and are closed when it is dropped.
pub struct BootstrapClient {
    servers: Vec<Server>,
    tls: Tls,
}

impl Upstream {
    pub fn bootstrap_client(&self, credentials: &Credentials) -> Result<BootstrapClient, TlsError> {
        Ok(self.client_with(Tls::new(credentials)?))
    }

    /// Sends no credentials, and does not verify the server. Use it only for content that is itself signed.
    pub fn insecure_client(&self) -> Result<BootstrapClient, TlsError> {
        Ok(self.client_with(Tls::insecure()?))
    }

    fn client_with(&self, tls: Tls) -> BootstrapClient {
        let servers = self.servers.iter();
        let servers = servers.map(|server| {
            let mut apart = Server::new(server.endpoint.clone());
            // Its bytes count in the same metrics.
            apart.sockets = server.sockets.clone();
            apart
        });
        BootstrapClient {
            servers: servers.collect(),
            tls,
        }
    }
}

impl BootstrapClient {
    /// Tries each server until one answers, so the request must be safe to repeat.
    pub async fn fetch(&self, mut request: Outgoing) -> Result<Reply, String> {
        let (token, limit) = (self.tls.token.clone(), request.time_limit());
        let headers = &mut request.head.headers;
        headers.extend(token.map(|token| (AUTHORIZATION, token)));
        let Payload::Whole(payload) = request.payload else {
            return Err("a stream cannot be repeated".into());
        };
        let mut failure = UpstreamError::Down.to_string();
        for server in &self.servers {
            let slot = match server.reach(Pool::Node, false, &self.tls).await {
                Ok(slot) => slot,
                Err(cause) => {
                    failure = cause.to_string();
                    continue;
                }
            };
            let exchange = slot.fetch(request.head.clone(), payload.clone());
            failure = match timeout(limit, exchange).await {
                Ok(Ok(reply)) => return Ok(reply),
                Ok(Err(cause)) => UpstreamError::Broken(cause).to_string(),
                Err(_) => UpstreamError::Timeout.to_string(),
            };
        }
        Err(failure)
    }
}

impl Drop for BootstrapClient {
    fn drop(&mut self) {
        self.servers.iter().for_each(Server::cut_connections);
    }
}
