//! The command line. Each command has a file with its arguments and a `run`.

mod check;
mod cluster;
mod compare;
mod completions;
mod config;
mod coordinator;
mod defaults;
mod demo;
mod doctor;
mod drain;
mod drill;
mod image;
mod inject;
mod install;
mod installer;
mod limits;
mod man;
mod output;
mod progress;
mod removal_check;
mod report;
mod run;
mod sidecar;
mod status;
mod uninstall;
mod version;
mod watchdog;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::limits::raise_descriptor_limit;
use self::output::print_json;
use crate::telemetry::log;

/// Keeps a Kubernetes node's Lease fresh, and its watches alive, while API servers fail or are replaced.
#[derive(Parser)]
#[command(name = "leasegate", version = crate::base::version::IN_WORDS)]
#[command(after_help = "New here? `leasegate demo` needs no cluster and no root.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// What to log to standard error, such as `debug` or `warn,leasegate=debug`
    #[arg(long, global = true, env = "LEASEGATE_LOG", default_value = "warn,leasegate=info", value_name = "FILTER")]
    #[arg(display_order = 100)]
    log: Targets,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::DemoArgs),
    Run(run::RunArgs),
    Status(status::StatusArgs),
    Report(report::ReportArgs),
    Compare(compare::CompareArgs),
    Drill(drill::DrillArgs),
    Drain(drain::DrainArgs),
    Undrain(drain::UndrainArgs),
    Check(check::CheckArgs),
    Doctor(doctor::DoctorArgs),
    Install(install::InstallArgs),
    Uninstall(uninstall::UninstallArgs),
    Image(image::ImageArgs),
    Coordinator(coordinator::CoordinatorArgs),
    Inject(inject::InjectArgs),
    Config(config::ConfigArgs),
    Version(version::VersionArgs),
    Completions(completions::CompletionsArgs),
    Man(man::ManArgs),
    #[command(hide = true)]
    Sidecar(sidecar::SidecarArgs),
    #[command(hide = true)]
    Watchdog(watchdog::WatchdogArgs),
    #[command(hide = true)]
    Installer(installer::InstallerArgs),
    #[command(hide = true)]
    InstallerJob(installer::JobArgs),
    #[command(hide = true)]
    RemovalCheck(removal_check::RemovalCheckArgs),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // A daemon drops log lines rather than block on their reader. Any other command waits, and loses none.
    let unattended = matches!(
        cli.command,
        Command::Run(_) | Command::Sidecar(_) | Command::Coordinator(_) | Command::Watchdog(_) | Command::Installer(_)
    );
    let Ok(_log_guard) = unattended.then(log::start).transpose() else {
        eprintln!("leasegate: cannot start a thread; raise the limit on processes");
        return ExitCode::FAILURE;
    };
    let writer =
        move || -> Box<dyn Write> { if unattended { Box::new(log::LogWriter) } else { Box::new(std::io::stderr()) } };
    let stderr = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    let stderr = stderr.with_target(false).with_ansi(std::io::stderr().is_terminal());
    // h2 warns of harmless frames, such as those that leasegate's own clients send to repeat an acknowledgement.
    let wants_h2 = cli.log.would_enable("h2", &tracing::Level::DEBUG);
    let filter = if wants_h2 { cli.log } else { cli.log.with_target("h2", tracing::level_filters::LevelFilter::OFF) };
    tracing_subscriber::registry().with(stderr.with_filter(filter)).init();

    run(cli.command).unwrap_or_else(|error| {
        // `leasegate report | head` is no failure.
        if error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == std::io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        let lines: Vec<_> = format!("{error:#}").lines().map(crate::base::terminal::plain).collect();
        _ = writer().write_all(format!("leasegate: {}\n", lines.join("\n")).as_bytes());
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    // One thread: a request then crosses no core, and a wedged task stops the heartbeat that the supervisor watches.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Demo(args) => demo::run(args).await,
            Command::Run(args) => run::run(args).await,
            Command::Status(args) => status::run(args).await,
            Command::Report(args) => report::run(args).await,
            Command::Compare(args) => compare::run(args).await,
            Command::Drill(args) => drill::run(args).await,
            Command::Inject(args) => inject::run(&args),
            Command::Sidecar(args) => sidecar::run(args).await,
            Command::Version(args) => version::run(&args),
            Command::Drain(args) => drain::run(args).await,
            Command::Undrain(args) => drain::undrain(args).await,
            Command::Check(args) => check::run(args).await,
            Command::Doctor(args) => doctor::run(args).await,
            Command::Install(args) => install::run(args).await,
            Command::Uninstall(args) => uninstall::run(args).await,
            Command::Image(args) => image::run(args).await,
            Command::Coordinator(args) => coordinator::run(args).await,
            Command::Config(args) => config::run(args).await,
            Command::Completions(args) => completions::run(args, Cli::command()).await,
            Command::Man(args) => man::run(args, Cli::command()).await,
            Command::Watchdog(args) => watchdog::run(args).await,
            Command::Installer(args) => installer::run(args).await,
            Command::RemovalCheck(args) => removal_check::run(args).await,
            Command::InstallerJob(args) => installer::run_job(args).await,
        }
    });
    runtime.shutdown_background();
    result
}
