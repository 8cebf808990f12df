"""The cfg keys that do not affect inference, and which Darknet each one betrays."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ONLY_IN_ALEXEYAB = _words("""
    adversarial_lr assisted_excitation attention badlabels_rejection_percentage beta_nms blur
    burnin_update cbn cls_normalizer contrastive contrastive_color contrastive_jit_flip
    counters_per_class cutmix delta_normalizer dont_update dropblock dropblock_size_abs
    dropblock_size_rel dynamic_minibatch ema_alpha equidistant_point flip focal_loss
    gaussian_noise grad_centr group_id iou_loss iou_normalizer iou_thresh iou_thresh_kind
    label_smooth_eps learning_rate_min letter_box loss_scale max_chart_loss max_delta mixup mosaic
    mosaic_bound new_coords nms_kind num_sigmas_reject_badlabels obj_normalizer objectness_smooth
    optimized_memory resize resize_step scale_x_y seq_scales sgdr_cycle sgdr_mult show_details
    show_receptive_field stream train_only_bn try_fix_nan unsupervised use_cuda_graph wait_stream
    weights_reject_freq workspace_size_limit_mb
""")

_READ = _words("cbn group_id letter_box new_coords scale_x_y")
TRAINING = (ONLY_IN_ALEXEYAB - _READ) | _words("""
    absolute adam angle aspect b1 b2 batch bias_match burn_in center class_scale classfix clip
    coord_scale decay dontsave eps exposure forced gamma hue ignore_thresh jitter learning_rate map
    mask_scale max max_batches max_crop max_ratio min_crop min_ratio momentum noobject_scale
    notruth object_scale onlyforward policy power probability random reorg rescore saturation
    scales smooth step steps stopbackward subdivisions thresh truth truth_thresh
""")

TRAINING_IN_NET = _words("scale time_steps")

# Features that are not supported, and so may be present only as 0.
SWITCHES = _words("""
    antialiasing background bin_output binary coordconv dontload dontloadscales flipped
    maxpool_depth maxpool_zero_nonmax numload reverse rotate scale_wh stretch stretch_sway sway
    xnor flatten extra
""")
