//! Which rows of the operands and of the output a cube's tile has. In a dense GEMM they are its own
//! tokens and outputs.
//!
//! With a gate, each four of a tile's outputs are two gates and then their two up projections, so one
//! lane has both factors of a product.

use super::{
    epilogue::Float4,
    groups::NONE,
    operand::Operand,
    tiling::{Origin, Tiling},
};
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Tile {
    /// Its first.
    pub token: usize,
    pub output: usize,
    /// For each token its row of the activations, and then for each its row of the output. They are
    /// here so that no load in the main loop waits for another from global memory.
    rows: ComptimeOption<Shared<[u32]>>,
    first_weight: usize,
    half: usize,
    #[cube(comptime)]
    height: usize,
    #[cube(comptime)]
    pub is_gated: bool,
}

#[cube]
impl Tile {
    /// Ends a cube that has no rows. The whole cube must call.
    pub fn open(tiling: &Tiling, origin: Origin) -> Tile {
        let height = comptime![tiling.tokens];
        let mut first_weight = 0usize;
        #[comptime]
        let rows = match &tiling.grouping {
            ComptimeOption::Some(grouping) => {
                let number = origin.token / height;
                let group = grouping.group(number, height);
                if group == NONE {
                    terminate!();
                }
                let mut rows = Shared::<[u32]>::new_slice(comptime![2 * height]);
                for place in range_stepped(UNIT_POS as usize, height.runtime(), CUBE_DIM as usize) {
                    let row = grouping.row(number, place, height);
                    rows[place] = select(row == NONE, 0, row / grouping.rows_per_input as u32);
                    rows[height + place] = row;
                }
                sync_cube();
                first_weight = group as usize * grouping.weight_rows;
                ComptimeOption::new_Some(rows)
            }
            ComptimeOption::None => ComptimeOption::new_None(),
        };
        let (token, output, is_gated) = (origin.token, origin.output, comptime![tiling.is_gated]);
        Tile { token, output, rows, first_weight, half: tiling.half, height, is_gated }
    }

    /// `token` may be past the tile's last.
    pub fn activation_row(&self, token: usize) -> usize {
        #[comptime]
        match &self.rows {
            ComptimeOption::Some(rows) => {
                rows[min(token - self.token, comptime![self.height - 1].runtime())] as usize
            }
            ComptimeOption::None => token,
        }
    }

    /// It is past the output's last if `token` has none.
    pub fn output_row(&self, token: usize) -> usize {
        #[comptime]
        match &self.rows {
            ComptimeOption::Some(rows) => rows[self.height + token - self.token] as usize,
            ComptimeOption::None => token,
        }
    }

    pub fn weight_row(&self, output: usize) -> usize {
        if comptime![self.is_gated] {
            self.first_weight + output / 4 * 2 + output % 2 + output / 2 % 2 * self.half
        } else {
            self.first_weight + output
        }
    }

    /// Of the vector of outputs from `output` on.
    pub fn weight_scales(&self, weights: &Operand, block: usize, output: usize) -> Float4 {
        let mut scales = Float4::new(weights.output_scale(block, self.weight_row(output)));
        if comptime![self.is_gated] {
            let of_up = weights.output_scale(block, self.weight_row(output + 2));
            scales.insert(2usize, of_up);
            scales.insert(3usize, of_up);
        }
        scales
    }
}
