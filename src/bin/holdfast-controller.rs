fn main() -> std::process::ExitCode {
    holdfast::controller_main()
}
