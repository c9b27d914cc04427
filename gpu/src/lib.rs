//! What GPU backends share: kernels, weight tiling, the compile cache and the launch plan.
