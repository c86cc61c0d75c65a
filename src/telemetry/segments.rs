//! One series of journal files: appended to, rotated, and held under a size.

#![expect(clippy::disallowed_methods, reason = "only the journal's thread and `report` come here")]

use std::fs::{DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

/// How many files a full series has. Each rotation deletes the oldest.
const SEGMENTS: u64 = 16;

/// Strangers have a series of their own, so that no flood of theirs can push the client's records out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Series {
    Client,
    Strangers,
    /// The watchdog's. It is small, and outside the size that the proxy keeps to.
    Host,
}

impl Series {
    fn prefix(self) -> &'static str {
        match self {
            Self::Client => "client-",
            Self::Strangers => "strangers-",
            Self::Host => "host-",
        }
    }

    fn share(self, total: u64) -> u64 {
        match self {
            Self::Client => total - total / 8,
            Self::Strangers => total / 8,
            Self::Host => total,
        }
    }
}

/// The files of a series in the state directory `dir`, oldest first. A pod may have left links and pipes there.
pub fn files(dir: &Path, series: Series) -> io::Result<Vec<PathBuf>> {
    let paths = numbered(&dir.join("journal"), series)?.into_iter().map(|(_, path)| path);
    Ok(paths.filter(|path| path.symlink_metadata().is_ok_and(|found| found.is_file())).collect())
}

/// Opens one of the [`files`], which may have been swapped for a link or a pipe since.
pub fn open_for_reading(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed()).open(path)
}

fn numbered(journal: &Path, series: Series) -> io::Result<Vec<(u64, PathBuf)>> {
    let number =
        |path: &Path| path.file_name()?.to_str()?.strip_prefix(series.prefix())?.strip_suffix(".jsonl")?.parse().ok();
    let paths = journal.read_dir()?.flatten().map(|entry| entry.path());
    let mut found: Vec<_> = paths.filter_map(|path| Some((number(&path)?, path))).collect();
    found.sort_unstable();
    Ok(found)
}

pub struct Segments {
    journal: PathBuf,
    series: Series,
    /// The newest file and its length.
    open: Option<(File, u64)>,
    unsynced: bool,
}

impl Segments {
    pub fn new(dir: &Path, series: Series) -> Self {
        Self::in_folder(dir.join("journal"), series)
    }

    pub fn in_folder(journal: PathBuf, series: Series) -> Self {
        Self { journal, series, open: None, unsynced: false }
    }

    /// Writes whole lines or nothing. `total` is the size of all series together.
    pub fn append(&mut self, lines: &[u8], total: u64) -> io::Result<()> {
        let share = self.series.share(total);
        let size = lines.len() as u64;
        let (mut file, length) = match self.open.take() {
            Some((file, length)) if length + size <= share / SEGMENTS => (file, length),
            full => {
                if let Some((file, _)) = full {
                    _ = file.sync_data();
                }
                self.open(share, size)?
            }
        };
        file.write_all(lines).inspect_err(|_| _ = file.set_len(length))?;
        self.open = Some((file, length + size));
        self.unsynced = true;
        Ok(())
    }

    /// How much can be appended at once without overshooting a file by much.
    pub fn batch_limit(&self, total: u64) -> usize {
        (self.series.share(total) / SEGMENTS / 2).min(64 << 10) as usize
    }

    /// Makes what was written survive a power cut, and closes a file that somebody deleted.
    pub fn sync(&mut self) {
        if std::mem::take(&mut self.unsynced) {
            self.open
                .take_if(|(file, _)| file.sync_data().is_err() || file.metadata().is_ok_and(|file| file.nlink() == 0));
        }
    }

    fn open(&self, share: u64, size: u64) -> io::Result<(File, u64)> {
        // If this fails for a reason that matters, so does the listing.
        let made = DirBuilder::new().mode(0o700).create(&self.journal);
        let mut old = numbered(&self.journal, self.series).map_err(|error| made.err().unwrap_or(error))?;
        let length = |path: &Path| path.symlink_metadata().map_or(0, |file| file.len());
        let next = old.last().map_or(1, |(number, _)| number.saturating_add(1));
        let path = match old.pop_if(|(_, path)| length(path) + size <= share / SEGMENTS || length(path) == 0) {
            Some((_, path)) => path,
            None => self.journal.join(format!("{}{next:08}.jsonl", self.series.prefix())),
        };
        let mut used = size.max(share / SEGMENTS);
        for (_, path) in old.iter().rev() {
            used += length(path);
            if used > share {
                std::fs::remove_file(path)?;
            }
        }
        // The watchdog writes here as root, and a pod may have put a link or a pipe in the file's place.
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
        let mut file =
            OpenOptions::new().read(true).append(true).create(true).mode(0o600).custom_flags(flags).open(path)?;
        // The chart's pod reads a journal whose folder has been opened to it.
        if self.journal.metadata()?.mode() & 0o004 != 0 {
            _ = file.set_permissions(Permissions::from_mode(0o644));
        }
        // A line that a power cut tore must not swallow the next.
        let length = file.metadata()?.len();
        let mut last = [b'\n'];
        file.read_at(&mut last, length.saturating_sub(1))?;
        if last != [b'\n'] {
            file.write_all(b"\n")?;
        }
        let length = file.metadata()?.len();
        Ok((file, length))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn content(dir: &Path, series: Series) -> String {
        files(dir, series).unwrap().iter().map(|path| std::fs::read_to_string(path).unwrap()).collect()
    }

    #[test]
    fn a_series_stays_under_its_cap_and_keeps_the_newest_lines_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let mut segments = Segments::new(dir.path(), Series::Client);
        for n in 0..1000 {
            segments.append(format!("{n:099}\n").as_bytes(), 32_000).unwrap();
            assert!(n % 50 != 0 || content(dir.path(), Series::Client).len() <= 28_000);
        }
        let kept: Vec<u32> = content(dir.path(), Series::Client).lines().map(|line| line.parse().unwrap()).collect();
        assert!(kept.len() > 240);
        assert_eq!(kept, (1000 - kept.len() as u32..1000).collect::<Vec<_>>());
    }

    #[test]
    fn a_link_or_a_pipe_is_no_file_of_the_journal() {
        let dir = tempfile::tempdir().unwrap();
        Segments::new(dir.path(), Series::Client).append(b"own\n", 32_000).unwrap();
        let [link, pipe] = [2, 3].map(|number| dir.path().join(format!("journal/client-{number}.jsonl")));
        std::os::unix::fs::symlink("client-00000001.jsonl", &link).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
        assert_eq!(content(dir.path(), Series::Client), "own\n");
        open_for_reading(&link).unwrap_err();
    }

    #[test]
    fn a_torn_last_line_does_not_damage_the_next() {
        let dir = tempfile::tempdir().unwrap();
        Segments::new(dir.path(), Series::Client).append(b"whole\nto", 32_000).unwrap();
        Segments::new(dir.path(), Series::Client).append(b"next\n", 32_000).unwrap();
        assert_eq!(content(dir.path(), Series::Client), "whole\nto\nnext\n");
    }
}
