//! Makes each field of a log line [`plain`] and short, whichever sink it goes to.

use std::fmt::Debug;

use tracing::field::{Field, Value, Visit, display};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::text::{cut, plain};

/// A server's message can be of any length, and the journal may be on flash.
const MAX_FIELD_BYTES: usize = 4096;

/// Passes on only events, since nothing here opens a span.
pub struct Escaping<L>(pub L);

/// An event's values, indexed by field.
struct Values(Vec<Option<Box<dyn Value>>>);

impl Visit for Values {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0[field.index()] = Some(Box::new(cut(plain(value), MAX_FIELD_BYTES)));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let text = cut(plain(&format!("{value:?}")), MAX_FIELD_BYTES);
        self.0[field.index()] = Some(Box::new(display(text)));
    }
}

impl<S: Subscriber, L: Layer<S>> Layer<S> for Escaping<L> {
    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut values = Values(event.fields().map(|_| None).collect());
        event.record(&mut values);
        let values: Vec<_> = values.0.iter().map(Option::as_deref).collect();
        // The journal's layer takes no custom formatter, so the event is rebuilt as tracing's macros build
        // it.
        let values = event.metadata().fields().value_set_all(&values);
        let event = Event::new(event.metadata(), &values);
        self.0.on_event(&event, context);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tracing_subscriber::prelude::*;

    use super::*;

    /// Reads an event as the journal's layer does.
    struct Sink(mpsc::Sender<String>);

    impl Visit for &Sink {
        fn record_str(&mut self, field: &Field, value: &str) {
            self.0.send(format!("{field}={value}")).unwrap();
        }

        fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
            self.record_str(field, &format!("{value:?}"));
        }
    }

    impl<S: Subscriber> Layer<S> for Sink {
        fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
            event.record(&mut &*self);
        }
    }

    #[test]
    fn a_sink_gets_every_field_escaped_and_bounded() {
        let (sender, fields) = mpsc::channel();
        let subscriber = tracing_subscriber::registry().with(Escaping(Sink(sender)));
        let (text, long) = ("a\n\u{202e}", "x".repeat(100_000));
        tracing::subscriber::with_default(subscriber, || {
            tracing::warn!(event = "link-down", node = %text, file = text, count = 7, "so {text}");
            tracing::warn!("{long}");
        });
        assert_eq!(
            fields.try_iter().collect::<Vec<_>>(),
            [
                r"message=so a\n\u{202e}",
                "event=link-down",
                r"node=a\n\u{202e}",
                r"file=a\n\u{202e}",
                "count=7",
                &format!("message={}...", &long[..4093]),
            ]
        );
    }
}
