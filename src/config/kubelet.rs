//! The little of kubelet's own configuration that decides whether pods come back.

use std::collections::HashMap;

use super::yaml::{self, Node};

#[derive(Debug, Default, PartialEq)]
pub struct KubeletConfig {
    pub shuts_down_gracefully: bool,
    /// The repositories whose images any pod may use. One that ends in `*` is a prefix.
    unverified: Vec<String>,
}

impl KubeletConfig {
    /// What cannot be read has kubelet's default.
    pub fn parse(file: &[u8]) -> Self {
        let document = yaml::parse(&super::decode_text(file)).ok().flatten();
        let fields: HashMap<String, Node> =
            document.and_then(|it| it.fields().ok()).unwrap_or_default();
        let text = |name: &str| fields.get(name)?.text().ok()?;
        let items = |name: &str| {
            fields
                .get(name)
                .and_then(|it| it.items().ok())
                .unwrap_or_default()
        };
        let listed = items("preloadedImagesVerificationAllowlist").iter();
        let is_positive = |duration: &str| duration.contains(|c| matches!(c, '1'..='9'));
        Self {
            shuts_down_gracefully: text("shutdownGracePeriod").is_some_and(is_positive)
                || !items("shutdownGracePeriodByPodPriority").is_empty(),
            unverified: match text("imagePullCredentialsVerificationPolicy") {
                Some("NeverVerify") => vec!["*".into()],
                Some("NeverVerifyAllowlistedImages") => listed
                    .filter_map(|it| it.text().ok()?.map(String::from))
                    .collect(),
                _ => Vec::new(),
            },
        }
    }

    /// Whether a pod must have the credentials that pulled an image of this repository.
    pub fn verifies(&self, repository: &str) -> bool {
        !self
            .unverified
            .iter()
            .any(|listed| match listed.strip_suffix('*') {
                Some(prefix) => repository.starts_with(prefix),
                None => repository == listed,
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_as_kubelet_reads_it() {
        let policy = "imagePullCredentialsVerificationPolicy";
        let list = "preloadedImagesVerificationAllowlist: [a.test/shop/*]";
        for (text, graceful, verifies) in [
            ("shutdownGracePeriod: 0s".into(), false, true),
            (
                "\u{feff}shutdownGracePeriod: \"30s\"\r\n".into(),
                true,
                true,
            ),
            (
                "shutdownGracePeriodByPodPriority:\n- priority: 0".into(),
                true,
                true,
            ),
            (format!("{policy}: NeverVerify"), false, false),
            (
                format!("{policy}: NeverVerifyAllowlistedImages\n{list}"),
                false,
                false,
            ),
            (list.to_owned(), false, true),
            ("- [".into(), false, true),
        ] {
            let config = KubeletConfig::parse(text.as_bytes());
            let found = (
                config.shuts_down_gracefully,
                config.verifies("a.test/shop/till"),
            );
            assert_eq!(found, (graceful, verifies), "{text}");
        }
    }
}
