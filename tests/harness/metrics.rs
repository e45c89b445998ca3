//! An agent's `/metrics`, at one moment.

use super::agent::Agent;

pub struct Scrape(pub String);

impl Scrape {
    #[track_caller]
    pub fn of(agent: &Agent) -> Self {
        Self(agent.health().get("/metrics").expect(200).text())
    }

    /// The values of a metric's series that have these labels, given as `a=b c=d`.
    pub fn series(&self, metric: &str, labels: &str) -> Vec<f64> {
        let wanted: Vec<_> = (labels.split_whitespace())
            .map(|label| format!("{}\"", label.replace('=', "=\"")))
            .collect();
        let value = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let parts: Vec<_> = series.split(['{', ',', '}']).collect();
            (parts[0] == metric && wanted.iter().all(|label| parts.contains(&&**label)))
                .then(|| value.parse().unwrap())
        };
        self.0.lines().filter_map(value).collect()
    }

    /// 0 if there is no such series.
    pub fn sum(&self, metric: &str, labels: &str) -> u64 {
        self.series(metric, labels).iter().sum::<f64>() as u64
    }
}
