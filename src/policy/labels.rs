//! Label selectors, as kubectl takes them. What the server might refuse or read otherwise does not parse.

use std::cmp::Ordering;

#[derive(Clone, Debug)]
pub struct LabelSelector(Vec<(String, Test)>);

#[derive(Clone, Debug)]
enum Test {
    Exists(bool),
    /// With `false`, also met by an object that lacks the label.
    Among(Vec<String>, bool),
    Compared(i64, Ordering),
}

impl LabelSelector {
    pub fn parse(text: &str) -> Option<Self> {
        if text.is_empty() {
            return Some(Self(Vec::new()));
        }
        let mut in_set = false;
        let between_terms = |c: char| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        };
        let terms = text.split(between_terms).map(parse_label);
        terms.collect::<Option<_>>().map(Self)
    }

    /// The one value that it allows a label.
    pub fn required(&self, label: &str) -> Option<&str> {
        self.0.iter().find_map(|(key, test)| match test {
            Test::Among(values, true) if key == label && values.len() == 1 => Some(&*values[0]),
            _ => None,
        })
    }

    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        let label_holds = |(key, test): &(String, Test)| match (test, label(key)) {
            (Test::Exists(wanted), actual) => actual.is_some() == *wanted,
            (Test::Among(values, wanted), actual) => {
                values.iter().any(|value| Some(&**value) == actual) == *wanted
            }
            (Test::Compared(bound, order), actual) => actual
                .and_then(|actual| actual.parse::<i64>().ok())
                .is_some_and(|actual| actual.cmp(bound) == *order),
        };
        self.0.iter().all(label_holds)
    }
}

fn parse_label(term: &str) -> Option<(String, Test)> {
    let term = trim(term);
    if let Some(key) = term.strip_prefix('!') {
        return Some((label_key(trim(key))?, Test::Exists(false)));
    }
    let (key, rest) = term.split_at(term.find([' ', '=', '!', '<', '>']).unwrap_or(term.len()));
    let rest = trim(rest);
    let one = |value: &str| match trim(value) {
        "" => Some(String::new()),
        value => word(value),
    };
    let set = |text: &str| {
        let values = trim(text).strip_prefix('(')?.strip_suffix(')')?.split(',');
        values.map(|value| word(trim(value))).collect::<Option<_>>()
    };
    let bound = |text: &str| word(trim(text))?.parse().ok();
    let test = if rest.is_empty() {
        Test::Exists(true)
    } else if let Some(value) = rest.strip_prefix("!=") {
        Test::Among(vec![one(value)?], false)
    } else if let Some(value) = rest.strip_prefix("==").or(rest.strip_prefix('=')) {
        Test::Among(vec![one(value)?], true)
    } else if let Some(values) = rest.strip_prefix("in") {
        Test::Among(set(values)?, true)
    } else if let Some(values) = rest.strip_prefix("notin") {
        Test::Among(set(values)?, false)
    } else if let Some(number) = rest.strip_prefix('>') {
        Test::Compared(bound(number)?, Ordering::Greater)
    } else {
        Test::Compared(bound(rest.strip_prefix('<')?)?, Ordering::Less)
    };
    Some((label_key(key)?, test))
}

fn trim(text: &str) -> &str {
    text.trim_matches(' ')
}

/// `None` unless it is a valid key, as of an annotation too.
pub fn label_key(key: &str) -> Option<String> {
    let (prefix, name) = key.split_once('/').unwrap_or(("a", key));
    let is_domain = prefix.len() <= 253
        && !prefix.contains(|c: char| c == '_' || c.is_ascii_uppercase())
        && prefix.split('.').all(|part| word(part).is_some());
    word(name).filter(|_| is_domain).map(|_| key.into())
}

/// A label's value, or its key after the prefix.
fn word(text: &str) -> Option<String> {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    let valid = text.len() <= 63
        && text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || "-_.".contains(c));
    valid.then(|| text.into())
}
