import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from synthetic import blobs, trainer

from probes import ClassifierProbe, DirectSteps, feed_forward


def fitted(*callbacks, checkpoint=None, **options):
    probe = ClassifierProbe(feed_forward([8, 4]))
    own = trainer(*callbacks, **options)
    own.fit(probe, datamodule=blobs(1, count=220), ckpt_path=checkpoint)
    return probe.networks[0][0].weight, own.global_step


def test_a_program_that_still_adds_it_gets_the_same_weights():
    assert torch.equal(fitted(DirectSteps())[0], fitted()[0])


def test_a_fit_resumes_from_inside_an_epoch(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
    _, steps = fitted(DirectSteps(), saver, enable_checkpointing=True)
    assert fitted(checkpoint=tmp_path / "step=7.ckpt")[1] == steps == 15
