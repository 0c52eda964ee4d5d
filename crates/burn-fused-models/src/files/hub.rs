//! A model on the Hugging Face Hub, whose files are downloaded on first use.

use crate::error::Error;
use hf_hub::{
    HFClientSync, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::path::PathBuf;

pub struct Repository {
    id: String,
    client: HFClientSync,
    /// Takes only what was downloaded before.
    pub is_offline: bool,
}

impl Repository {
    pub fn open(id: &str) -> Result<Self, Error> {
        // The values that huggingface_hub takes as true.
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_uppercase();
        let is_offline = ["1", "ON", "YES", "TRUE"].contains(&offline.as_str());
        let client = HFClientSync::new()
            .map_err(|error| Error::File(format!("cannot reach the hub: {error}")))?;
        Ok(Self { id: id.to_owned(), client, is_offline })
    }

    pub fn find(&self, file: &str) -> Result<Option<PathBuf>, Error> {
        let (owner, name) = hf_hub::split_id(&self.id);
        match self
            .client
            .model(owner, name)
            .download_file()
            .filename(file)
            .local_files_only(self.is_offline)
            .progress(DownloadBar::new(file))
            .send()
        {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(HFError::LocalEntryNotFound { .. }) if self.is_offline => Ok(None),
            Err(error) => Err(Error::File(format!(
                "cannot download {file} of the model {}: {error}",
                self.id
            ))),
        }
    }
}

impl std::fmt::Debug for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.id)
    }
}

struct DownloadBar(ProgressBar);

impl DownloadBar {
    fn new(file: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
            .expect("a valid template");
        let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
        Self(bar.with_finish(ProgressFinish::AndClear))
    }
}

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed)
            }
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
