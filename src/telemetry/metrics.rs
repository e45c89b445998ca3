//! Prometheus' text format. prometheus-client would add 68 kB to the agent, and writes OpenMetrics instead.

use std::fmt::{Display, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::text::is_hidden;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// From a fast SSD's sync to a commit that counts as failed.
const BUCKET_MILLIS: [u64; 6] = [5, 25, 100, 500, 1000, 5000];

pub type Label<'a> = (&'a str, &'a str);

fn in_seconds(time: Duration) -> String {
    format!("{}.{:06}", time.as_secs(), time.subsec_micros())
}

#[derive(Default)]
pub struct Histogram {
    /// The counts are not cumulative. The last bucket has no upper bound.
    buckets: [AtomicU64; BUCKET_MILLIS.len() + 1],
    micros: AtomicU64,
}

impl Histogram {
    pub fn observe(&self, took: Duration) {
        let bucket = BUCKET_MILLIS.partition_point(|&bound| Duration::from_millis(bound) < took);
        self.buckets[bucket].fetch_add(1, Relaxed);
        self.micros.fetch_add(took.as_micros() as u64, Relaxed);
    }
}

/// One scrape. Samples belong to the metric that was last begun.
#[derive(Default)]
pub struct Page {
    text: String,
    name: &'static str,
}

impl Page {
    pub fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "gauge", help)
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "counter", help)
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "histogram", help)
    }

    fn begin(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        self.name = name;
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        self
    }

    pub fn value(&mut self, value: u64) {
        self.sample(&[], value);
    }

    pub fn sample(&mut self, labels: &[Label], value: u64) {
        self.line("", labels, &value);
    }

    pub fn seconds(&mut self, labels: &[Label], value: Duration) {
        self.line("", labels, &in_seconds(value));
    }

    pub fn distribution(&mut self, label: Label, histogram: &Histogram) {
        let mut count = 0;
        for (at, bucket) in histogram.buckets.iter().enumerate() {
            count += bucket.load(Relaxed);
            let bound = BUCKET_MILLIS.get(at).map_or("+Inf".into(), |&millis| {
                let bound = in_seconds(Duration::from_millis(millis));
                bound.trim_end_matches('0').trim_end_matches('.').to_owned()
            });
            self.line("_bucket", &[label, ("le", &bound)], &count);
        }
        let sum = Duration::from_micros(histogram.micros.load(Relaxed));
        self.line("_sum", &[label], &in_seconds(sum));
        self.line("_count", &[label], &count);
    }

    fn line(&mut self, suffix: &str, labels: &[Label], value: &dyn Display) {
        let text = &mut self.text;
        text.extend([self.name, suffix]);
        for (at, (name, value)) in labels.iter().enumerate() {
            text.extend([if at == 0 { "{" } else { "," }, name, "=\""]);
            for (at, character) in value.char_indices() {
                match character {
                    '\n' => text.push_str("\\n"),
                    // The format has no escape for these, so the value itself gets one. So does what
                    // only looks like one: two series must not come out alike.
                    _ if is_hidden(character) || value[at..].starts_with("\\u{") => {
                        let _ = write!(text, "\\{}", character.escape_unicode());
                    }
                    '"' | '\\' => text.extend(['\\', character]),
                    _ => text.push(character),
                }
            }
            text.push('"');
        }
        let close = if labels.is_empty() { "" } else { "}" };
        let _ = writeln!(text, "{close} {value}");
    }

    pub fn finish(self) -> String {
        self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_label_values_cannot_break_a_line() {
        let (mut page, histogram) = (Page::default(), Histogram::default());
        for millis in [5, 6, 1000, 9000] {
            histogram.observe(Duration::from_millis(millis));
        }
        page.histogram("t", "Time.")
            .distribution(("a", "\"\\\n"), &histogram);
        let text = page.finish().replace(r#"a="\"\\\n""#, "A");
        for line in [
            r#"t_bucket{A,le="0.005"} 1"#,
            r#"t_bucket{A,le="1"} 3"#,
            r#"t_bucket{A,le="+Inf"} 4"#,
            "t_sum{A} 10.011000",
            "t_count{A} 4",
        ] {
            assert!(text.lines().any(|each| each == line), "{line} in {text}");
        }
    }
}
