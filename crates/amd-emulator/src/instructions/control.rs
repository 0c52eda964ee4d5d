//! Branches, barriers and waits.

use super::{Decoded, Site, on_wave};
use crate::{
    counters::Counter,
    disassembly::Statement,
    operand::VCC,
    wave::{State, Wave},
};
use anyhow::{Context, Result};

pub fn decode(statement: &mut Statement<'_>, site: Site<'_>) -> Decoded {
    let count = || Ok::<_, anyhow::Error>(statement.operands::<1>()?[0].integer()? as usize);
    match statement.mnemonic {
        // Scheduling hints, and what keeps caches or the pipeline right. Neither is modelled.
        "s_nop" | "s_code_end" | "s_clause" | "s_delay_alu" | "s_wait_alu" | "s_sendmsg"
        | "global_inv" | "global_wb" | "buffer_inv" | "buffer_wbl2" | "s_wait_storecnt"
        | "s_barrier_signal" => {
            statement.modifiers.clear();
            on_wave(|_| {})
        }
        "s_endpgm" => on_wave(|wave| wave.state = State::Ended),
        "s_barrier" | "s_barrier_wait" => on_wave(|wave| wave.state = State::AtBarrier),

        "s_branch" => branch(statement, site, |_| true),
        "s_cbranch_scc0" => branch(statement, site, |wave| !wave.scc),
        "s_cbranch_scc1" => branch(statement, site, |wave| wave.scc),
        "s_cbranch_vccz" => branch(statement, site, |wave| wave.mask(VCC) == 0),
        "s_cbranch_vccnz" => branch(statement, site, |wave| wave.mask(VCC) != 0),
        "s_cbranch_execz" => branch(statement, site, |wave| wave.exec() == 0),
        "s_cbranch_execnz" => branch(statement, site, |wave| wave.exec() != 0),

        "s_waitcnt" => wait(cdna_counts(statement)?),
        "s_wait_loadcnt" => wait(vec![(Counter::Vector, count()?)]),
        "s_wait_dscnt" => wait(vec![(Counter::Lds, count()?)]),
        "s_wait_kmcnt" => wait(vec![(Counter::Scalar, count()?)]),
        "s_wait_storecnt_dscnt" => wait(vec![(Counter::Lds, count()? & 63)]),
        "s_wait_loadcnt_dscnt" => {
            wait(vec![(Counter::Vector, count()? >> 8 & 63), (Counter::Lds, count()? & 63)])
        }
        _ => Ok(None),
    }
}

/// Its operand is a signed 16-bit count of words, from the next instruction.
fn branch(statement: &Statement<'_>, site: Site<'_>, is_taken: fn(&Wave) -> bool) -> Decoded {
    let words = statement.operands::<1>()?[0].integer()? as i16;
    let address = site.address.wrapping_add_signed(4 + 4 * i64::from(words));
    let target =
        site.addresses.binary_search(&address).ok().context("no instruction is at its target")?;
    on_wave(move |wave| {
        if is_taken(wave) {
            wave.next = target;
        }
    })
}

/// CDNA has one counter for LDS and scalar memory.
fn cdna_counts(statement: &mut Statement<'_>) -> Result<Vec<(Counter, usize)>> {
    let [vector, shared] = [statement.take_integer("vmcnt")?, statement.take_integer("lgkmcnt")?];
    statement.take("expcnt");
    let counts = [(Counter::Vector, vector), (Counter::Lds, shared), (Counter::Scalar, shared)];
    Ok(counts.into_iter().filter_map(|(counter, left)| Some((counter, left? as usize))).collect())
}

fn wait(counts: Vec<(Counter, usize)>) -> Decoded {
    on_wave(move |wave| {
        counts.iter().for_each(|&(counter, left)| wave.counters.wait(counter, left))
    })
}
