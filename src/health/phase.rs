//! A backend's phases, and the one table of how it moves between them. docs/architecture.md shows the same table.

use self::Phase::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Known when the proxy started, and not yet checked.
    Starting,
    /// Found later, and not yet checked.
    New,
    Healthy,
    /// It works, and must stay good for a while before it is preferred.
    Recovering,
    /// It lost a race, and is being checked.
    Overtaken,
    /// It fails its checks, and so do the others. It stays in use, because a move would gain nothing.
    Suspect,
    Failed,
}

/// What has been found out about a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealthFinding {
    Passed,
    PassedAfterHold,
    Relisted,
    LostRace,
    FailedWithAll,
    /// After a shared fault one server has to be the last to say that it is ready, so this differs from `FailedAlone`.
    UnreadyAlone,
    FailedAlone,
    /// Nothing depends on it, or it only throttles, so no witness was asked.
    FailedUnwitnessed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Its hold begins: the time for which it must stay good.
    Hold,
    /// The trouble counts against it, so that a relapse doubles its next hold.
    Demote,
    /// The same, and its watches and waiting reads leave.
    Evacuate,
}

const ANY: &[Phase] = &[Starting, New, Healthy, Recovering, Overtaken, Suspect, Failed];

/// The first row that fits is taken. With none, the backend stays as it is.
const TRANSITIONS: [(&[Phase], HealthFinding, Phase, Option<Effect>); 11] = [
    (&[Starting, Suspect], HealthFinding::Passed, Healthy, None),
    (&[New, Overtaken, Failed], HealthFinding::Passed, Recovering, Some(Effect::Hold)),
    (&[Recovering], HealthFinding::PassedAfterHold, Healthy, None),
    (&[Healthy], HealthFinding::Relisted, Recovering, Some(Effect::Hold)),
    (&[Healthy, Recovering], HealthFinding::LostRace, Overtaken, Some(Effect::Demote)),
    (&[Suspect, Failed], HealthFinding::LostRace, Failed, Some(Effect::Demote)),
    (ANY, HealthFinding::FailedWithAll, Suspect, None),
    (&[Suspect], HealthFinding::UnreadyAlone, Failed, Some(Effect::Demote)),
    (ANY, HealthFinding::UnreadyAlone, Failed, Some(Effect::Evacuate)),
    (ANY, HealthFinding::FailedAlone, Failed, Some(Effect::Evacuate)),
    (ANY, HealthFinding::FailedUnwitnessed, Failed, Some(Effect::Demote)),
];

impl Phase {
    pub fn after(self, finding: HealthFinding) -> (Self, Option<Effect>) {
        let row = TRANSITIONS.iter().find(|(from, on, ..)| *on == finding && from.contains(&self));
        row.map_or((self, None), |(.., to, effect)| (*to, *effect))
    }

    pub fn works(self) -> bool {
        matches!(self, Healthy | Recovering)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_shows_the_same_table() {
        let rows = TRANSITIONS.map(|(from, finding, to, effect)| {
            let names: Vec<_> = from.iter().map(|phase| format!("{phase:?}")).collect();
            let from = if from == ANY { "Any".to_owned() } else { names.join(", ") };
            let finding = match finding {
                HealthFinding::Passed => "It passes a check.",
                HealthFinding::PassedAfterHold => "It passes a check after its hold.",
                HealthFinding::Relisted => "It returns to the cluster's list.",
                HealthFinding::LostRace => "A hedge to another backend answers first.",
                HealthFinding::FailedWithAll => "It fails a check, and no witness passes.",
                HealthFinding::UnreadyAlone => "It says that it is not ready, and a witness passes.",
                HealthFinding::FailedAlone => "It fails in any other way, and a witness passes.",
                HealthFinding::FailedUnwitnessed => {
                    "It fails while nothing depends on it, or answers 429 while it is not active."
                }
            };
            let effect = match effect {
                None => "Nothing.",
                Some(Effect::Hold) => "Its hold begins.",
                Some(Effect::Demote) => "A relapse is counted.",
                Some(Effect::Evacuate) => "A relapse is counted, and its watches leave.",
            };
            format!("| {from} | {finding} | {to:?} | {effect} |\n")
        });
        let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/architecture.md");
        let table = format!("|---|---|---|---|\n{}\n", rows.concat());
        assert!(std::fs::read_to_string(manual).unwrap().contains(&table), "the manual lacks:\n{table}");
    }
}
