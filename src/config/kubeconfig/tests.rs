use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::certs::{Certified, fixtures::*};

const SERVER: &str = "https://api.example:6443";
const CA_FILE: &str = "certificate-authority: pki/ca.crt";
const TOKEN: &str = "token: hunter2";

/// A kubeconfig as kubeadm lays it out, with these lines for its cluster and its user.
fn yaml(cluster: &[&str], user: &[&str]) -> String {
    let (cluster, user) = (cluster.join("\n    "), user.join("\n    "));
    format!(
        "apiVersion: v1
clusters:
- cluster:
    server: {SERVER}
    {cluster}
  name: edge
contexts:
- context:
    cluster: edge
    user: node
  name: node@edge
current-context: node@edge
kind: Config
preferences: {{}}
users:
- name: node
  user:
    {user}
"
    )
}

fn inline(field: &str, pem: &str) -> String {
    format!("{field}-data: {}", BASE64_STANDARD.encode(pem))
}

struct Directory(TempDir);

impl Directory {
    fn new() -> Self {
        let directory = Directory(TempDir::new().unwrap());
        fs::create_dir(directory.0.path().join("pki")).unwrap();
        directory.write("pki/ca.crt", CA);
        directory
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }

    fn load(&self, content: impl AsRef<[u8]>) -> Kubeconfig {
        Kubeconfig::load(&self.write("config", content), None).unwrap()
    }

    /// The message from whichever step refuses `content`.
    fn refusal(&self, content: &str) -> String {
        let (message, debug) = match Kubeconfig::load(&self.write("config", content), None) {
            Err(error) => (error.to_string(), format!("{error:?}")),
            Ok(config) => {
                let error = config.credentials().unwrap_err();
                (error.to_string(), format!("{error:?}"))
            }
        };
        assert!(!format!("{message}{debug}").contains("hunter2"), "{debug}");
        message
    }
}

fn client(certificate: &str, key: &str) -> Option<Certified> {
    let chain = certs::certificates(certificate).unwrap();
    Some(Certified::new(chain, certs::private_key(key).unwrap()).unwrap())
}

#[test]
fn every_way_of_saving_a_kubeconfig_gives_the_same_credentials() {
    let authority = inline("certificate-authority", CA);
    let certificate = inline("client-certificate", RSA_CERTIFICATE);
    let key = inline("client-key", RSA_KEY);
    let plain = yaml(&[&authority], &[&certificate, &key]);
    let (head, tail) = key.split_at(80);
    let folded = format!("{head}\n      {tail}");
    let blanks = ["token: ''", "exec: null", "as-groups: []", "client-key:"];
    let data = |pem: &str| BASE64_STANDARD.encode(pem);
    let json = json!({
        "clusters": [{"name": "c", "cluster": {
            "server": SERVER, "certificate-authority-data": data(CA)}}],
        "users": [{"name": "u", "user": {
            "client-certificate-data": data(RSA_CERTIFICATE), "client-key-data": data(RSA_KEY)}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
    });
    let binary = format!("client-key-data: !!binary {}", data(&data(RSA_KEY)));
    let merged = yaml(&["<<: *shared", &authority], &[&certificate, &key]);
    let shared = "shared: &shared {server: overridden, insecure-skip-tls-verify: no}";
    let marked = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
    let forms: [Vec<u8>; _] = [
        plain.clone().into(),
        marked.clone().into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        format!("# edge\n---\n{plain}").into(),
        format!("{plain}---\n").into(),
        format!("{shared}\n{merged}").into(),
        plain
            .replace("name: edge", "name: &name edge")
            .replace("cluster: edge", "cluster: *name")
            .into(),
        plain.replace(&key, &binary).into(),
        json.to_string().into(),
        format!("{json:#}").replace("  ", "\t").into(),
        plain.replace(&key, &folded).into(),
        plain
            .replace(&key, &folded.replace(": ", ": |\n      "))
            .into(),
        plain.replace("current-context: node@edge", "").into(),
        plain.replace("t: node@edge", "t: \"\"").into(),
        plain.replace(": edge", ": 1.10").into(),
        plain.replace(&authority, CA_FILE).into(),
        format!("{plain}    {}", blanks.join("\n    ")).into(),
    ];
    let expected = Credentials {
        roots: certs::roots(CA).unwrap(),
        client: client(RSA_CERTIFICATE, RSA_KEY),
        token: None,
    };
    let directory = Directory::new();
    for (index, form) in forms.iter().enumerate() {
        let config = directory.load(form);
        assert_eq!(config.server, SERVER, "form {index}");
        assert_eq!(config.credentials().unwrap(), expected, "form {index}");
    }
}

#[test]
fn a_rotated_certificate_is_read_through_its_symlink() {
    let directory = Directory::new();
    let user = ["client-certificate: now.pem", "client-key: now.pem"];
    let config = directory.load(yaml(&[CA_FILE], &user));
    let missing = config.credentials().unwrap_err().to_string();
    assert!(missing.contains("now.pem: No such file"), "{missing}");

    let link = directory.0.path().join("now.pem");
    for (name, certificate, key) in [
        ("old.pem", RSA_CERTIFICATE, RSA_KEY),
        ("new.pem", EC_CERTIFICATE, EC_KEY),
    ] {
        let target = directory.write(name, format!("{certificate}{key}"));
        std::os::unix::fs::symlink(target, &link).unwrap();
        let read = config.credentials().unwrap().client;
        assert_eq!(read, client(certificate, key));
        fs::remove_file(&link).unwrap();
    }
}

#[test]
fn a_token_file_is_reread_and_outranks_an_inline_token() {
    let directory = Directory::new();
    let token = |config: &Kubeconfig| config.credentials().unwrap().token.unwrap();
    let config = directory.load(yaml(&[CA_FILE], &[TOKEN]));
    assert_eq!(token(&config), "Bearer hunter2");
    assert!(token(&config).is_sensitive());
    assert!(!format!("{config:?}").contains("hunter2"));

    let config = directory.load(yaml(&[CA_FILE], &[TOKEN, "tokenFile: token"]));
    for value in ["first", "second"] {
        directory.write("token", format!("{value}\r\n"));
        assert_eq!(token(&config), format!("Bearer {value}"));
    }
}

#[test]
fn only_the_chosen_context_must_be_usable() {
    let config = json!({
        "clusters": [{"name": "c", "cluster": {
            "server": SERVER, "certificate-authority": "ca.crt", "extensions": [{"name": "x"}],
            "tls-server-name": "kubernetes", "proxy-url": "http://proxy.example:3128"}}],
        "users": [{"name": "node", "user": {"token": "t"}},
                  {"name": "person", "user": {"exec": {"command": "login"}}}],
        "contexts": [{"name": "a", "context": {"cluster": "c", "user": "person"}},
                     {"name": "b", "context": {"cluster": "c", "user": "node"}}],
    });
    let directory = Directory::new();
    let path = directory.write("config", config.to_string());
    let chosen = Kubeconfig::load(&path, Some("b")).unwrap();
    assert_eq!(chosen.tls_server_name.unwrap(), "kubernetes");
    assert_eq!(chosen.proxy_url.unwrap(), "http://proxy.example:3128");
    for (context, cause) in [
        (None, r#"choose one of "a", "b" with --context"#),
        (
            Some("a"),
            r#"user "person" has an exec plugin whose apiVersion"#,
        ),
        (Some("z"), r#"no context named "z"; it has "a", "b""#),
    ] {
        let message = Kubeconfig::load(&path, context).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn what_is_wrong_is_refused_by_name_and_without_secrets() {
    let good = yaml(&[CA_FILE], &[TOKEN]);
    let user = |lines: &[&str]| yaml(&[CA_FILE], lines);
    let cluster = |lines: &[&str]| yaml(lines, &[TOKEN]);
    let certificate = inline("client-certificate", EC_CERTIFICATE);
    let with_key = |key: &str| user(&[&certificate, key]);
    let chain = |levels: u32, link: &str| {
        let alias = |n: u32| link.replace('*', &format!("*a{}", n - 1));
        let level = |n| format!("k{n}: &a{n} {}\n", alias(n));
        format!("k0: &a0 x\n{}", (1..levels).map(level).collect::<String>())
    };
    let keys: String = (0..1000).map(|n| format!("k{n},")).collect();
    let merges = format!("{}{{{keys}}}{}", "&a {<<: ".repeat(100), "}".repeat(100));
    let pasted = format!("client-key: {}hunter2", BASE64_STANDARD.encode(EC_KEY));
    let directory = Directory::new();
    for (content, cause) in [
        (user(&["auth-provider: {name: oidc}"]), "an auth-provider"),
        (user(&["username: a", "password: hunter2"]), "username"),
        (user(&[TOKEN, "as: admin"]), "impersonation"),
        (user(&[]), r#"user "node" has no credentials"#),
        (user(&[&certificate]), "no client-key"),
        (user(&["client-key: k"]), "no client-certificate"),
        (user(&[TOKEN, "client-cert: c"]), r#"field "client-cert""#),
        (user(&["token hunter2: x"]), r#"field "token""#),
        (user(&["token: Bearer hunter2"]), "must be one word"),
        (user(&["tokenFile: eyJhunter2"]), "takes a path"),
        (with_key(&pasted), "client-key, which takes a path"),
        (with_key("client-key-data: hunter2!"), "not base64"),
        (with_key(&inline("client-key", RSA_KEY)), "does not match"),
        (cluster(&[]), "no certificate-authority"),
        (cluster(&["insecure-skip-tls-verify: true"]), "insecure"),
        (cluster(&[CA_FILE, "certificate-authority-data: x"]), "both"),
        (good.replace(SERVER, ""), "no server"),
        (good.replace("r: edge", "r: x"), r#""x"; it has "edge""#),
        (good.replace("r: node", "r: x"), r#""x"; it has "node""#),
        (good.replace("    token", "  token"), "indentation"),
        (format!("{good}- name: node"), "more than one user"),
        (String::new(), "no contexts"),
        (
            user(&["token: 'hunter2"]),
            "line 18, column 12: this is not",
        ),
        (user(&["hunter2"]), "line 18"),
        (user(&["token: [hunter2]"]), "another kind of value"),
        (user(&[TOKEN, TOKEN]), "given twice"),
        (user(&["token:\u{a0}hunter2"]), "no-break space"),
        (format!("{good}---\n{good}"), "second YAML document"),
        (user(&["token: *hunter2"]), "line 18, column 12"),
        (
            user(&["<<: {auth-provider: {name: hunter2}}"]),
            "an auth-provider",
        ),
        (cluster(&["insecure-skip-tls-verify: Yes"]), "insecure"),
        (cluster(&["insecure-skip-tls-verify: hunter2"]), "line 5"),
        ("[".repeat(100_000), "not valid YAML"),
        ("- ".repeat(100_000), "not valid YAML"),
        (chain(10, "[*, *]"), "no contexts"),
        (chain(100, "[*, *]"), "repeat too much"),
        (
            chain(1000, "[[[[[[[[[[[[[[[[*]]]]]]]]]]]]]]]]"),
            "nested too deeply",
        ),
        (merges, "repeat too much"),
    ] {
        let message = directory.refusal(&content);
        assert!(message.contains(cause), "{cause:?} is not in: {message}");
    }
}
