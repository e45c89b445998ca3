//! The reference node as bars, each pair scaled to the larger of its two.

use crate::Part;
use crate::table::Measure::{self, *};
use crate::table::Results;

const SHOWN: [Measure; 10] = [
    Binary, IdleMemory, PeakMemory, IdleCpu, SliceCpu, IdleFlash, SyncFlash, IdleUplink, CatchUp,
    BlackHole,
];
const AGENTS: [(&str, &str); 2] = [("holdfast", "#0b6bcb"), ("yurthub", "#9aa3ad")];
const LEFT: usize = 200;
const LONGEST: f64 = 400.0;
const ROW: usize = 38;

pub fn draw(results: &Results) -> String {
    let height = ROW * (SHOWN.len() + 1) + 6;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" font-family="sans-serif" font-size="13">
<title>holdfast and yurthub on the reference node; shorter is better</title>
<rect width="700" height="{height}" fill="#fff"/>
"##
    );
    let bar = |x: usize, y: usize, width: f64, colour: &str, text: &str| {
        format!(
            "<rect x=\"{x}\" y=\"{y}\" width=\"{width:.1}\" height=\"13\" fill=\"{colour}\"/><text x=\"{:.0}\" y=\"{}\">{text}</text>\n",
            x as f64 + width + 6.0,
            y + 11
        )
    };
    for (place, (name, colour)) in AGENTS.into_iter().enumerate() {
        svg += &bar(LEFT + 110 * place, 12, 13.0, colour, name);
    }
    for (row, measure) in SHOWN.into_iter().enumerate() {
        let (top, label) = (ROW * (row + 1) + 4, measure.label().0);
        let (x, y) = (LEFT - 10, top + 18);
        svg += &format!("<text x=\"{x}\" y=\"{y}\" text-anchor=\"end\">{label}</text>\n");
        let figures = results.medians(Part::Reference, measure);
        let figures = figures.map(|figure| figure.expect("the chart is of the reference node"));
        for (place, figure) in figures.into_iter().enumerate() {
            let width = (LONGEST * figure / figures[0].max(figures[1])).max(1.0);
            svg += &bar(
                LEFT,
                top + 14 * place,
                width,
                AGENTS[place].1,
                &measure.show(figure),
            );
        }
    }
    svg + "</svg>\n"
}
