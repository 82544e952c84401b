/* Options and settings by name, and structs from older headers. test_options.c holds the table
 * against each rule's fields. */
#include "support/snapshot.h"

static o8_status get(const o8_options *options, const o8_config *config, const o8_option *option,
                     o8_value *value) {
    return option->of_step ? o8_config_get(config, option->name, value)
                           : o8_options_get(options, option->name, value);
}

static o8_status set(o8_options *options, o8_config *config, const o8_option *option,
                     o8_value value) {
    return option->of_step ? o8_config_set(config, option->name, value)
                           : o8_options_set(options, option->name, value);
}

START_TEST(the_stated_bounds_are_the_enforced_ones) {
    const o8_option *option = NULL;
    for (size_t i = 0; (option = o8_option_at(i)); i++) {
        describe_case("%s of %s", option->name, o8_rule_name(_i));
        REQUIRE_TRUE(o8_option_named(option->name) == option);
        o8_options options = o8_default_options(_i);
        o8_config config = o8_default_config();
        o8_value value, initial;
        if (!o8_rule_has_option(_i, option->name)) {
            REQUIRE_REFUSED(get(&options, &config, option, &value), option->name, o8_rule_name(_i));
            REQUIRE_REFUSED(set(&options, &config, option, o8_real_value(0)), "no such option");
            continue;
        }
        REQUIRE_OK(get(&options, &config, option, &initial));
        REQUIRE_EQUAL(initial.type, option->type);
        const double inside[] = {option->least, fmin(option->most, 0x1p62)};
        for (int k = 0; k < COUNT(inside); k++) {
            REQUIRE_OK(set(&options, &config, option, o8_real_value(inside[k])));
            REQUIRE_OK(get(&options, &config, option, &value));
            REQUIRE_EQUAL(value.real, inside[k]);
        }
        const double outside[] = {nextafter(option->least, -INFINITY), 2 * option->most + 1, NAN};
        for (int k = 0; k < COUNT(outside); k++)
            REQUIRE_REFUSED(set(&options, &config, option, o8_real_value(outside[k])), option->name,
                            option->bounds);
        REQUIRE_OK(get(&options, &config, option, &value));
        REQUIRE_EQUAL(value.real, inside[1]);
        REQUIRE_OK(set(&options, &config, option, initial));
    }
}
END_TEST

START_TEST(values_are_converted_only_if_exact) {
    o8_options options = o8_default_options(O8_ADAMW);
    o8_config config = o8_default_config();
    o8_value value;
    REQUIRE_OK(o8_options_set(&options, "min_8bit_size", o8_real_value(1e4)));
    REQUIRE_OK(o8_options_set(&options, "lr", o8_integer_value(2)));
    REQUIRE_OK(o8_options_set(&options, "amsgrad", o8_integer_value(1)));
    REQUIRE_OK(o8_options_set(&options, "rounding", o8_choice_value("residual8")));
    REQUIRE_OK(o8_options_set(&options, "codec", o8_integer_value(O8_CODEC_DYNAMIC)));
    REQUIRE_OK(o8_config_set(&config, "seed", o8_integer_value(UINT64_MAX - 1)));
    REQUIRE_REFUSED(o8_options_set(&options, "min_8bit_size", o8_real_value(0.5)), "0.5", "whole");
    REQUIRE_REFUSED(o8_options_set(&options, "min_8bit_size", o8_integer_value(1ULL << 63)),
                    "2^63");
    REQUIRE_REFUSED(o8_options_set(&options, "amsgrad", o8_integer_value(256)), "false or true");
    REQUIRE_REFUSED(o8_options_set(&options, "rounding", o8_choice_value("up")), "up", "nearest");
    REQUIRE_REFUSED(o8_options_set(&options, "rounding", o8_choice_value(NULL)), "rounding");
    REQUIRE_REFUSED(o8_options_set(&options, "lr", o8_choice_value("1e-3")), "lr", "1e-3");
    REQUIRE_TRUE(options.min_8bit_size == 10000 && options.lr == 2 && options.amsgrad);
    REQUIRE_TRUE(options.rounding == O8_ROUND_RESIDUAL8 && options.codec == O8_CODEC_DYNAMIC);
    REQUIRE_OK(o8_config_get(&config, "seed", &value));
    REQUIRE_TRUE(value.integer == UINT64_MAX - 1 && config.seed == UINT64_MAX - 1);
    REQUIRE_OK(o8_options_get(&options, "codec", &value));
    REQUIRE_TRUE(!strcmp(value.choice, "dynamic") && value.integer == O8_CODEC_DYNAMIC);

    REQUIRE_REFUSED(o8_options_get(&options, "seed", &value), "seed", "whole step");
    REQUIRE_REFUSED(o8_config_get(&config, "lr", &value), "lr", "group");
    REQUIRE_REFUSED(o8_options_get(&options, "learning_rate", &value), "learning_rate");
    REQUIRE_REFUSED(o8_options_get(&options, NULL, &value), "name");
    REQUIRE_REFUSED(o8_options_get(NULL, "lr", &value), "options");
    REQUIRE_REFUSED(o8_config_set(NULL, "seed", value), "config");
    REQUIRE_TRUE(!o8_option_named("learning_rate") && !o8_option_named(NULL));
    REQUIRE_TRUE(!o8_rule_has_option(O8_RULE_COUNT, "lr") &&
                 !o8_option_named("zero_grad")->is_saved);
}
END_TEST

START_TEST(a_config_tells_what_it_implies) {
    o8_config config = o8_default_config();
    REQUIRE_TRUE(!o8_config_needs_all_grads(&config) && o8_config_first_loss_scale(&config) == 1);
    config.dynamic_loss_scale = true;
    REQUIRE_TRUE(o8_config_needs_all_grads(&config) &&
                 o8_config_first_loss_scale(&config) == 65536);
    config.loss_scale = 8;
    REQUIRE_EQUAL(o8_config_first_loss_scale(&config), 8);
    config = o8_default_config();
    config.max_grad_norm = 1;
    REQUIRE_TRUE(o8_config_needs_all_grads(&config));
    config.growth_factor = 3;
    REQUIRE_REFUSED(o8_config_check(&config), "growth_factor");
    REQUIRE_EQUAL(o8_config_first_loss_scale(&config), 0);
}
END_TEST

/* What lies past the end of a short struct is not the caller's, and here is garbage. */
static void shorten(void *whole, size_t bytes, size_t struct_size) {
    memset((char *)whole + struct_size, 0xff, bytes - struct_size);
    memcpy(whole, &struct_size, sizeof struct_size);
}

START_TEST(a_shorter_struct_takes_the_defaults) {
    rig *whole = rig_new(CORE), *older = rig_new(_i);
    whole->config.max_grad_norm = older->config.max_grad_norm = 0.5;
    shorten(&older->config, sizeof(o8_config), offsetof(o8_config, skip_nonfinite));
    for (int k = 0; k < 3; k++) {
        o8_options options = o8_default_options(O8_ADAMW);
        o8_tensor tensor = shaped(O8_BF16, 16, 256);
        options.lr = 0.1 * (k + 1);
        rig_add(whole, options, tensor);
        slot *s = rig_add(older, options, tensor);
        if (k == 0) continue;
        shorten(&s->options, sizeof options, offsetof(o8_options, beta2));
        if (_i == CORE) shorten(&s->tensor, sizeof tensor, offsetof(o8_tensor, state_bits));
        REQUIRE_REFUSED(o8_options_set(&s->options, "eps", o8_real_value(1)), "eps", "newer");
    }
    rig_run_noisy(whole, &(rng){1}, 1, 3);
    rig_run_noisy(older, &(rng){1}, 1, 3);
    REQUIRE_MATCHES(older, take_snapshot(whole, WEIGHTS | STATE));
}
END_TEST

#if __has_builtin(__builtin_clear_padding)
#define ENDS_IN_PADDING(type)                                                                      \
    ({                                                                                             \
        type whole;                                                                                \
        memset(&whole, 1, sizeof whole);                                                           \
        __builtin_clear_padding(&whole);                                                           \
        ((const char *)&whole)[sizeof whole - 1] == 0;                                             \
    })

/* A later field could hide there, and struct_size would not tell who has it. */
START_TEST(no_struct_that_grows_ends_in_padding) {
    REQUIRE_TRUE(!ENDS_IN_PADDING(o8_options));
    REQUIRE_TRUE(!ENDS_IN_PADDING(o8_config));
    REQUIRE_TRUE(!ENDS_IN_PADDING(o8_tensor));
    REQUIRE_TRUE(!ENDS_IN_PADDING(o8_load_options));
    REQUIRE_TRUE(ENDS_IN_PADDING(struct {
        double x;
        bool flag;
    }));
}
END_TEST
#endif

START_TEST(negate_lr_mirrors_the_step) {
    rig *r = rig_new(HANDLE);
    o8_options options = o8_default_options(O8_ADAMW);
    options.lr = 0.1;
    options.weight_decay = 0.5;
    options.negate_lr = true;
    const slot *s = rig_add_flat(r, options, O8_F32);
    slot_fill(s, 1);
    rig_run(r, 1, 1);
    REQUIRE_ALL_NEAR(s->weight, 1.15, 1e-6);
    REQUIRE_ALL_NEAR(slot_state(s, "exp_avg"), 0.1, 0.01);
}
END_TEST

SUITE(names) {
    add_test(suite, the_stated_bounds_are_the_enforced_ones, O8_RULE_COUNT, QUICK);
    add_test(suite, values_are_converted_only_if_exact, 1, QUICK);
    add_test(suite, a_config_tells_what_it_implies, 1, QUICK);
    add_test(suite, a_shorter_struct_takes_the_defaults, LEVEL_COUNT, QUICK);
#ifdef ENDS_IN_PADDING
    add_test(suite, no_struct_that_grows_ends_in_padding, 1, QUICK);
#endif
    add_test(suite, negate_lr_mirrors_the_step, 1, QUICK);
}
