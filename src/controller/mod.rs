//! The cloud side.

pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
