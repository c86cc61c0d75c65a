fn main() -> std::process::ExitCode {
    leasegate::main()
}
