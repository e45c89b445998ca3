//! A running agent's config files. Their values apply only at a start, but a mistake is reported as soon as
//! it appears, while there is still time to fix it.

use std::sync::OnceLock;

use parking_lot::Mutex;

use super::{LastGood, Mistake, Setting};

const NODE_NAME: &str = "node-name";

/// The result of validating the files.
#[derive(Default)]
pub struct Validation {
    pub mistakes: Vec<Mistake>,
    /// This is a mistake too if it differs from the name in the node's certificate.
    pub node_name: Option<Setting>,
}

impl Validation {
    /// Compares the configured name with the certificate's. Unlike other mistakes, this one quotes its
    /// value.
    pub fn contradiction(&self, certified: &str) -> Option<Mistake> {
        let setting = self.node_name.as_ref()?;
        let given = super::node_name(setting.value.as_ref().ok()?).ok()?;
        // A bootstrap token is also a valid node name, and must not be shown.
        let is_token = given.split('.').map(str::len).eq([6, 16]);
        let shown = if is_token { "another name" } else { &given };
        let problem = format!("it says {shown}, but this node's certificate says {certified}");
        (given != certified).then(|| Mistake::new(setting, NODE_NAME, problem))
    }
}

type Read = Box<dyn Fn() -> Vec<Setting> + Send + Sync>;
type Validator = Box<dyn Fn(&[Setting]) -> Validation + Send + Sync>;

#[derive(Default)]
pub struct Configuration {
    /// Whether the agent has worked on this node before. If so, no mistake stops its start.
    has_worked: bool,
    /// The values in use, until they have been saved as the last good ones.
    applied: Mutex<Option<LastGood>>,
    /// Never locked across disk I/O.
    seen: Mutex<(Vec<Setting>, Validation)>,
    files: Option<(Read, Validator)>,
    certified: OnceLock<String>,
}

impl Configuration {
    pub fn new(
        has_worked: bool,
        applied: Option<LastGood>,
        seen: (Vec<Setting>, Validation),
        read: impl Fn() -> Vec<Setting> + Send + Sync + 'static,
        validate: impl Fn(&[Setting]) -> Validation + Send + Sync + 'static,
    ) -> Self {
        Self {
            has_worked,
            applied: Mutex::new(applied),
            seen: Mutex::new(seen),
            files: Some((Box::new(read), Box::new(validate))),
            certified: OnceLock::new(),
        }
    }

    /// Records the name in the node's certificate. A first start fails if the settings give another name.
    pub fn certify(&self, node: &str) -> Result<(), Mistake> {
        let _ = self.certified.set(node.into());
        let Some(mistake) = self.seen.lock().1.contradiction(node) else {
            return Ok(());
        };
        if let Some(applied) = &mut *self.applied.lock() {
            applied.settings.retain(|setting| setting.key != NODE_NAME);
        }
        if self.has_worked {
            Ok(())
        } else {
            Err(mistake)
        }
    }

    pub fn mistakes(&self) -> Vec<Mistake> {
        let validation = &self.seen.lock().1;
        let name = (self.certified.get()).and_then(|node| validation.contradiction(node));
        validation.mistakes.iter().cloned().chain(name).collect()
    }

    pub fn log_mistakes(&self) {
        for mistake in self.mistakes() {
            tracing::warn!(event = "config", "{mistake}; the last good value applies");
        }
    }

    /// Blocks.
    pub fn reread(&self) {
        let Some((read, validate)) = &self.files else {
            return;
        };
        let settings = read();
        if settings != self.seen.lock().0 {
            let validation = validate(&settings);
            *self.seen.lock() = (settings, validation);
            self.log_mistakes();
        }
    }

    /// Rereads the files, and saves the values in use as the last good ones if the agent `works`. It blocks.
    pub fn refresh(&self, works: bool) {
        self.reread();
        let applied = self.applied.lock().take_if(|_| works);
        if let Some(applied) = applied
            && let Err(cause) = applied.save()
        {
            tracing::debug!("cannot keep the last good settings yet: {cause}");
            *self.applied.lock() = Some(applied);
        }
    }
}
