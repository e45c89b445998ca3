//! Names, as Kubernetes allows them.

/// kubelet trims and lower-cases its name too.
pub fn node_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-';
    let label = |label: &str| {
        !label.is_empty() && label.trim_matches('-') == label && label.chars().all(allowed)
    };
    if name.len() <= 253 && name.split('.').all(label) {
        Ok(name)
    } else {
        Err("a node's name has only letters, digits, `-` and `.`, and begins and ends with a letter or digit".into())
    }
}

pub fn namespace_name(text: &str) -> Result<String, &'static str> {
    let name = node_name(text).ok().filter(|name| !name.contains('.'));
    name.ok_or("a namespace's name has only letters, digits and `-`")
}
