// The text to learn from, as bytes.
#pragma once

#include <string>

constexpr size_t min_text_bytes = 1000;

struct Corpus {
    std::string train, held_out;
};

// Drops a byte-order mark and turns CRLF into LF. Throws if the file cannot be trained on.
std::string read_text(const std::string &path);

// This project's docs and sources.
std::string read_project_text();

// Holds out a tenth, in passages from all over the text, so that both parts are of one kind.
Corpus split(const std::string &text);

// The held-out loss of guessing from byte frequencies alone: the mark that a model has to beat.
double frequency_loss(const Corpus &corpus);

// Replaces control characters and broken UTF-8, which a model of bytes is free to write.
std::string printable(const std::string &bytes);
