#include "server/api.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>
#include <utility>

#include "core/log.h"
#include "server/api_error.h"
#include "server/api_keys.h"
#include "server/routes.h"

namespace nybble::server {

Api::Api(Engine& engine, ServedModel model, ApiOptions options)
    : engine_(engine), model_(std::move(model)), options_(std::move(options)) {
  const auto generating = [this](auto read) {
    return [this, read](const Field& body, const Wake& wake) {
      return admit(read(body, model_), wake);
    };
  };
  const auto answering = [this](auto answer) {
    return [this, answer](const Field& body, const Wake& /*wake*/) {
      return reply_now(json_response(answer(body, model_)));
    };
  };
  const auto models = [created = std::time(nullptr)](const Field& /*body*/,
                                                     const ServedModel& served) {
    return list_models(served, created);
  };
  const auto health = [this](const Field& /*body*/, const Wake& /*wake*/) {
    check_health();
    return reply_now({});
  };
  routes_ = {
      {"POST", "/v1/chat/completions", generating(read_chat_completion)},
      {"POST", "/v1/completions", generating(read_completion)},
      {"POST", "/tokenize", answering(tokenize)},
      {"POST", "/detokenize", answering(detokenize)},
      {"GET", "/v1/models", answering(models)},
      {.method = "GET", .path = "/health", .serve = health, .needs_key = false},
  };
}

std::optional<HttpResponse> Api::screen(const HttpRequest& request) {
  const Route* route = find_route(request.path);
  const bool open = options_.keys.empty() || (route != nullptr && !route->needs_key);
  if (!open && !authorizes(request.authorization, options_.keys)) {
    return error_response({401, "the API key is missing or wrong; send Authorization: Bearer KEY"});
  }
  if (route == nullptr) {
    return error_response({404, format_text("there is no route {}", abridged(request.path))});
  }
  if (route->method != request.method) {
    HttpResponse response =
        error_response({405, format_text("{} takes {}, not {}", route->path, route->method,
                                         abridged(request.method))});
    response.headers.emplace_back("Allow", route->method);
    return response;
  }
  return std::nullopt;
}

std::unique_ptr<Reply> Api::handle(const HttpRequest& request, Wake wake) {
  try {
    const Json json = request.method == "POST"
                          ? parse_json_object(request.body, "the request's body")
                          : Json::object();
    const Field body(json);
    check_model_name(body["model"]);
    return find_route(request.path)->serve(body, wake);
  } catch (const ApiError& error) {
    return reply_now(error_response(error));
  } catch (const Error& error) {
    return reply_now(error_response({400, error.what()}));
  } catch (const std::exception& error) {
    log_line(LogLevel::error, format_text("{} failed: {}", request.path, error.what()));
    return reply_now(error_response({500, error.what()}));
  }
}

const Api::Route* Api::find_route(std::string_view path) const {
  const auto route = std::find_if(routes_.begin(), routes_.end(),
                                  [&](const Route& candidate) { return candidate.path == path; });
  return route == routes_.end() ? nullptr : &*route;
}

void Api::check_model_name(const Field& name) const {
  const std::string wanted = name.text().value_or("");
  if (wanted.empty() || std::count(model_.names.begin(), model_.names.end(), wanted) > 0) return;
  throw ApiError(404,
                 format_text("the model {} does not exist; this server has {}",
                             json_string(abridged(wanted)), json_string(model_.names.front())),
                 "model");
}

void Api::check_health() const {
  if (!engine_.healthy()) throw ApiError(503, "the device has failed; restart the server");
}

std::unique_ptr<Reply> Api::admit(GenerationJob generation, const Wake& wake) {
  check_health();
  const auto choices = static_cast<int>(generation.choices.size());
  if (choices > options_.max_unfinished) {
    fail("the request makes {} choices, and --max-num-queued-reqs is {}; split it", choices,
         options_.max_unfinished);
  }
  const std::lock_guard lock(admission_);
  if (engine_.unfinished_requests() > options_.max_unfinished - choices) {
    throw ApiError(503, format_text("the queue of {} requests is full; try again shortly",
                                    options_.max_unfinished));
  }
  return start_generation(engine_, std::move(generation), wake);
}

}  // namespace nybble::server
