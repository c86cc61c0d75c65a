use std::io::Write;
use std::process::ExitCode;

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = "Examples:
  leasegate completions bash > /etc/bash_completion.d/leasegate
  leasegate completions zsh > /usr/local/share/zsh/site-functions/_leasegate
  leasegate completions fish > ~/.config/fish/completions/leasegate.fish")]
pub struct CompletionsArgs {
    /// The shell to complete for
    shell: clap_complete::Shell,
}

pub async fn run(args: CompletionsArgs, mut command: clap::Command) -> anyhow::Result<ExitCode> {
    // Through a buffer, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "leasegate", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
