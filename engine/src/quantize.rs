//! Writing a model as a quantized GGUF file.

use std::{path::Path, sync::Arc};

use crate::{
    Progress, Result, Stage, WeightType,
    source::{self, HubId, Report},
};

/// Writes a model, named as for [`Model::load`](crate::Model::load), as a new GGUF file, and gives that file's size.
///
/// `mix` is as for [`Options::quantize`](crate::Options::quantize). The work runs on the current rayon pool. The file
/// appears whole or not at all, and it is an error if `out` exists.
///
/// ```
/// let folder = tempfile::tempdir()?;
/// let out = folder.path().join("tiny.gguf");
/// let bytes = castiron::quantize("../fixtures/llama/hf", &out, castiron::mix_named("Q4_K_M")?, |_| ())?;
/// assert_eq!(bytes, out.metadata()?.len());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn quantize(
    model: impl AsRef<Path>,
    out: impl AsRef<Path>,
    mix: WeightType,
    report: impl Fn(Progress) + Send + Sync + 'static,
) -> Result<u64> {
    let (model, report): (_, Report) = (model.as_ref(), Arc::new(report));
    let file = source::open(model, report.clone())?;
    // The hub's folders are named after commits.
    let name = HubId::of(model).map_or(&*file.info().name, |id| id.name);
    let progress = |done, total| report(Progress { stage: Stage::Quantize, done, total });
    Ok(file.write_gguf(out, name, mix, &progress)?)
}
