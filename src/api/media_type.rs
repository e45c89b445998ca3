//! The forms in which a client can ask for objects, read from its `Accept` header.

use serde::{Deserialize, Serialize};

use super::JSON;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MediaType {
    #[default]
    Full,
    Metadata,
    /// What kubectl prints, in this version of `meta.k8s.io`.
    Table(String),
    /// Any other conversion, by its parameters. Aggregated discovery is one.
    Other(String),
}

impl MediaType {
    /// The media type that asks for it, for a list or else for a get or a watch.
    pub fn accept_header(&self, list: bool) -> String {
        match self {
            Self::Full => JSON.into(),
            Self::Metadata => format!("{JSON};as={};g=meta.k8s.io;v=v1", metadata_kind(list)),
            Self::Table(version) => format!("{JSON};as=Table;g=meta.k8s.io;v={version}"),
            Self::Other(parameters) => format!("{JSON};{parameters}"),
        }
    }

    /// The forms that a client accepts as JSON, best first.
    pub fn accepted(accept: &str, list: bool) -> Vec<Self> {
        if accept.trim().is_empty() {
            return vec![Self::Full];
        }
        let mut ranked: Vec<(f32, Self)> = (accept.split(','))
            .filter_map(|clause| Self::of_clause(clause, list))
            .filter(|(quality, _)| *quality > 0.0)
            .collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        ranked.into_iter().map(|(_, form)| form).collect()
    }

    fn of_clause(clause: &str, list: bool) -> Option<(f32, Self)> {
        let mut parts = clause.split(';').map(str::trim);
        if !matches!(parts.next()?, JSON | "application/*" | "*/*") {
            return None;
        }
        let mut quality = 1.0;
        let mut parameters = Vec::new();
        for part in parts {
            match part.split_once('=') {
                Some(("q", value)) => quality = value.parse().ok()?,
                Some(("stream" | "charset" | "pretty", _)) | None => {}
                Some(_) => parameters.push(part),
            }
        }
        parameters.sort_unstable();
        let media_type = match parameters[..] {
            [] => Self::Full,
            ["as=Table", "g=meta.k8s.io", "v=v1"] => Self::Table("v1".into()),
            ["as=Table", "g=meta.k8s.io", "v=v1beta1"] => Self::Table("v1beta1".into()),
            [kind, "g=meta.k8s.io", "v=v1"]
                if kind.strip_prefix("as=") == Some(metadata_kind(list)) =>
            {
                Self::Metadata
            }
            _ => Self::Other(parameters.join(";")),
        };
        Some((quality, media_type))
    }
}

fn metadata_kind(list: bool) -> &'static str {
    if list {
        "PartialObjectMetadataList"
    } else {
        "PartialObjectMetadata"
    }
}

/// The `Accept` header that asks for one object in these forms.
pub fn accept_header(media_types: &[MediaType]) -> String {
    let clauses = media_types.iter().map(|form| form.accept_header(false));
    clauses.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_headers_of_real_clients_give_their_json_forms_in_order() {
        use MediaType::{Full, Metadata, Other, Table};
        let table = "application/json;q=0.5,application/json;as=Table;v=v1;g=meta.k8s.io";
        let metadata_list = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
        let metadata = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
        let other = "application/json;g=x;v=v2;as=List";
        for (accept, list, expected) in [
            ("", true, vec![Full]),
            ("application/vnd.kubernetes.protobuf, */*", true, vec![Full]),
            ("application/vnd.kubernetes.protobuf", true, vec![]),
            ("application/yaml,application/json;q=0", true, vec![]),
            (table, true, vec![Table("v1".into()), Full]),
            (metadata_list, true, vec![Metadata]),
            (metadata, false, vec![Metadata]),
            (other, false, vec![Other("as=List;g=x;v=v2".into())]),
        ] {
            assert_eq!(MediaType::accepted(accept, list), expected, "{accept}");
            for media_type in expected {
                let again = media_type.accept_header(list);
                assert_eq!(MediaType::accepted(&again, list), [media_type]);
            }
        }
    }
}
