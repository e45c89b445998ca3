fn main() -> std::process::ExitCode {
    holdfast::agent_main()
}
