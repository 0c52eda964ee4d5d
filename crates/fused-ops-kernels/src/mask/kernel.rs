use crate::{
    parts::{grid::*, weight::*},
    selection::{batch::*, chunk::*, rank::*, scratch::DEAD},
};
use cubecl::prelude::*;

#[cube(launch_unchecked, address_type = "dynamic")]
pub fn apply_mask<F: Float, N: Size>(
    batch: &Batch<F, N>,
    output: &mut [Vector<F, N>],
    output_stride: usize,
    #[define(F)] _dtype: ElemType,
) {
    let (index, chunk) = (grid_row(), row_unit());
    if index >= batch.rows || chunk >= batch.dense_chunks {
        terminate!();
    }
    let row = batch.row(index);
    let verdict = batch.verdict(&row);
    let dead = verdict.status == DEAD;
    let lanes = N::value();
    let first = first_token(chunk);
    let dropped = F::cast_from(from_bits(NEG_INFINITY_BITS));

    let mut vectors = Array::<Vector<F, N>>::new(comptime![CHUNK / lanes]);
    #[unroll]
    for vector in 0..comptime![CHUNK / lanes] {
        vectors[vector] = Vector::new(dropped);
    }
    // Most chunks keep nothing, and are not read again.
    if dead || batch.chunk_peak(&row, chunk) >= rank_key(verdict.pivot) {
        #[unroll]
        for vector in 0..comptime![CHUNK / lanes] {
            let token = first + token_offset(vector * lanes);
            let mut logits = batch.logits_at(&row, token);
            #[unroll]
            for lane in 0..lanes {
                let logit = logits.extract(lane);
                let rank =
                    rank_of(key_of(u32::reinterpret(f32::cast_from(logit))), token + lane as u32);
                logits.insert(lane, select(dead || rank >= verdict.pivot, logit, dropped));
            }
            vectors[vector] = logits;
        }
    }
    #[unroll]
    for vector in 0..comptime![CHUNK / lanes] {
        let token = first + token_offset(vector * lanes);
        if token < batch.vocab {
            output[index * output_stride + token as usize / lanes] = vectors[vector];
        }
    }
}
