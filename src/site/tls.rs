//! Mutual TLS with raw public keys (RFC 7250). There is no certificate, so no clock and no CA matter.

use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::sign::any_supported_type;
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::certs::{private_key, provider};

pub type Stream = Box<TlsStream<TcpStream>>;

/// This node's own key.
#[derive(Clone)]
pub struct Identity {
    key: Arc<CertifiedKey>,
    /// As the Node and the roster have it.
    pub public: String,
}

impl Identity {
    pub fn parse(pem: &str) -> Option<Self> {
        let signer = any_supported_type(&private_key(pem).ok()?).ok()?;
        let public = signer.public_key()?.to_vec();
        Some(Self {
            public: BASE64_STANDARD.encode(&public),
            key: Arc::new(CertifiedKey::new(vec![public.into()], signer)),
        })
    }

    /// Fails unless the other end proves that it has `key`.
    pub async fn connect(&self, stream: TcpStream, key: &str) -> io::Result<Stream> {
        let own = AlwaysResolvesClientRawPublicKeys::new(self.key.clone());
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Pinned(vec![key.into()])))
            .with_client_cert_resolver(Arc::new(own));
        config.resumption = Resumption::disabled();
        stream.set_nodelay(true)?;
        let name = ServerName::from(stream.peer_addr()?.ip());
        let stream = TlsConnector::from(Arc::new(config))
            .connect(name, stream)
            .await?;
        Ok(Box::new(stream.into()))
    }

    /// Also returns which of the `keys` the other end has proved that it has.
    pub async fn accept(
        &self,
        stream: TcpStream,
        keys: Vec<String>,
    ) -> io::Result<(Stream, String)> {
        let own = AlwaysResolvesServerRawPublicKeys::new(self.key.clone());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(Arc::new(Pinned(keys)))
            .with_cert_resolver(Arc::new(own));
        config.send_tls13_tickets = 0;
        stream.set_nodelay(true)?;
        let stream = TlsAcceptor::from(Arc::new(config)).accept(stream).await?;
        let shown = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        let key = shown
            .map(|key| BASE64_STANDARD.encode(key))
            .unwrap_or_default();
        Ok((Box::new(stream.into()), key))
    }
}

/// Accepts these keys, and no other.
#[derive(Debug)]
struct Pinned(Vec<String>);

type Verified = Result<HandshakeSignatureValid, Error>;

impl Pinned {
    fn check(&self, key: &[u8]) -> Result<(), Error> {
        let is_pinned = self.0.contains(&BASE64_STANDARD.encode(key));
        is_pinned
            .then_some(())
            .ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

/// What the two verifiers' traits have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Verified {
            Err(Error::General("TLS 1.2 is not offered".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Verified {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &key.as_ref().into(),
                signature,
                &algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ECDSA_NISTP256_SHA256]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Pinned {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;
    use crate::certs::Key;

    #[tokio::test]
    async fn each_end_must_hold_a_key_that_the_other_has_pinned() {
        let [server, client, stranger] =
            [(); 3].map(|()| Identity::parse(&Key::generate().unwrap().pem()).unwrap());
        // It shows a member's public key, which is no secret, and signs with its own.
        let posing_as = |member: &Identity| Identity {
            key: Arc::new(CertifiedKey::new(
                member.key.cert.clone(),
                stranger.key.key.clone(),
            )),
            public: member.public.clone(),
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let meet = async |listening: &Identity, dialling: &Identity| {
            let outbound = TcpStream::connect(listener.local_addr().unwrap())
                .await
                .unwrap();
            let inbound = listener.accept().await.unwrap().0;
            let (accepted, connected) = tokio::join!(
                listening.accept(inbound, vec![client.public.clone()]),
                dialling.connect(outbound, &server.public)
            );
            (accepted.ok().map(|(_, key)| key), connected.is_ok())
        };
        assert_eq!(
            meet(&server, &client).await,
            (Some(client.public.clone()), true)
        );
        assert_eq!(meet(&server, &stranger).await.0, None);
        assert_eq!(meet(&server, &posing_as(&client)).await.0, None);
        assert_eq!(meet(&stranger, &client).await, (None, false));
        assert_eq!(meet(&posing_as(&server), &client).await, (None, false));
    }
}
